"""A trial's validation and test scores, pooled over owners and folds by their scored cells."""

from collections.abc import Mapping, Sequence

import numpy as np

from skerry.datasets.base import Preprocessor
from skerry.evaluation.metrics import MEAN, RMSE
from skerry.federation import step
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.pipeline import owner_models
from skerry.pipeline.fitting import ExperimentSetup, fit_local_model
from skerry.pipeline.owner_models import Owner
from skerry.storage.serialization import Arrays

_SCORED_SPLITS = ("valid", "test")


@step(id="pipeline.count_validation_rows", discloses="its number of rows")
def count_validation_rows(owner: Owner, preprocessor: Preprocessor) -> dict[str, int]:
    return {"rows": len(owner.data.build_examples(preprocessor, validating=True)["test"])}


@step(id="pipeline.score_trial_model", discloses="scores")
def score_trial_model(owner: Owner, shared: FittedPipeline) -> Arrays:
    personalized = owner_models.personalize_pipeline(owner, shared)
    pipelines = owner_models.list_federated_pipelines(owner.data.job, shared, personalized)
    return _compute_score_sums(owner, shared.preprocessor, pipelines, ["naive"])


@step(id="pipeline.score_baseline_models", discloses="scores")
def score_baseline_models(
    owner: Owner, preprocessor: Preprocessor, setup: ExperimentSetup, pooled: FittedPipeline | None
) -> Arrays:
    local = fit_local_model(owner, setup, preprocessor.fold)
    pipelines = {"alone": local.pipeline} if local else {}
    pipelines |= {"pooled": pooled} if pooled else {}
    return _compute_score_sums(owner, preprocessor, pipelines, [] if local else ["alone"])


def _compute_score_sums(
    owner: Owner,
    preprocessor: Preprocessor,
    pipelines: Mapping[str, FittedPipeline],
    naive_settings: Sequence[str],
) -> Arrays:
    """Return each score times its number of cells, stacked with that number."""
    sums = {}
    for split in _SCORED_SPLITS:
        validating = split == "valid"
        test_set = owner.data.build_test_set([preprocessor], validating=validating)
        sums[f"cells {split}"] = cells = test_set.compute_scored_cell_checksums(
            owner.data.job.target
        )
        predictions = owner_models.predict_settings(owner, pipelines, validating=validating)
        predictions |= dict.fromkeys(naive_settings, test_set.naive)
        for setting in sorted(predictions, key=lambda setting: setting != "alone"):
            owner_models.validate_predictions(owner, setting, predictions[setting])
            for metric, values in test_set.compute_comparison_scores(predictions[setting]).items():
                additive = values[:, 0] ** (2 if _is_root_metric(metric) else 1)
                weight = cells[0] * ~np.isnan(additive)
                sums[f"score {split} {setting} {metric}"] = np.stack(
                    [np.nan_to_num(additive) * weight, weight]
                )
    return sums


def aggregate_fold_scores(folds: Sequence[Arrays]) -> tuple[Arrays, list[list[list[int]]]]:
    """Return the scores by "split setting metric", and the checksums of the scored cells."""
    totals = {name: np.sum([fold[name] for fold in folds], 0) for name in folds[0]}
    scores = {}
    for name, total in totals.items():
        if name.startswith("score "):
            metric = RMSE if _is_root_metric(name.split()[3]) else MEAN
            scores[name.removeprefix("score ")] = metric.compute_value(total)
    return scores, [totals[f"cells {split}"].tolist() for split in _SCORED_SPLITS]


def _is_root_metric(metric: str) -> bool:
    return metric.startswith("rmse")
