"""Scoring at an owner: every setting's predictions for its test rows, and its own result."""

import io
from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from skerry.config import Job
from skerry.data.site_metadata import collect_site_attributes
from skerry.datasets.base import Preprocessor
from skerry.datasets.example_refs import get_examples
from skerry.datasets.examples import SplitName
from skerry.evaluation.importance import compute_permutation_importance
from skerry.evaluation.verdict import Verdict, combine_verdicts, compute_verdict_flags
from skerry.federation import step
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.inference.personal_model import (
    LOCAL,
    NAIVE,
    PERSONALIZED,
    SHARED,
    PersonalModel,
    mix_predictions,
)
from skerry.pipeline import distribution_evaluation, job_resolution, owner_models, pretest_refit
from skerry.pipeline.fitting import ExperimentSetup, fit_local_model
from skerry.pipeline.owner_models import Owner
from skerry.pipeline.period_scores import compute_period_scores
from skerry.pipeline.personalization import CalibratedFit, choose_personal_models
from skerry.report.results import OwnerResult
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks import get_task_capabilities
from skerry.tasks.base import TestSet

_COUNTED_SPLITS: tuple[SplitName, ...] = ("train", "valid", "test")
_SETTINGS_BY_MEMBER = {SHARED: "shared", PERSONALIZED: "federated", LOCAL: "alone", NAIVE: "naive"}
"""The setting that each member predicts before it is mixed."""


class FoldEvaluation(Record, id="pipeline.fold_evaluation"):
    predictions: Arrays
    """By setting, and what `evaluate_distribution` returns for the federated model."""
    row_counts: dict[str, int]
    local_loss_curve: tuple[float, ...] | None
    """None if the owner had too few rows to train alone."""
    has_personal_model: bool
    feature_importance: dict[str, float]
    explanation: Record | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class OwnerOutput:
    """All that a finished run leaves with one owner."""

    result: OwnerResult
    personal_model: PersonalModel | None
    predictions: bytes
    """The scored predictions as Parquet, if the job asked for them."""
    site_attributes: dict[str, dict[str, float]] = field(default_factory=dict)


def list_compared_settings(job: Job, has_pooled: bool) -> list[str]:
    """Return the compared settings, in the order of the first axis of scores."""
    capabilities = get_task_capabilities(job)
    return [
        "naive",
        *capabilities.baselines,
        "alone",
        *dict.fromkeys([capabilities.verdict_setting, "federated", "shared"]),
        *["pooled"] * has_pooled,
        *job_resolution.get_method_variants(job),
    ]


def get_owner_output(owner: Owner) -> OwnerOutput:
    predictions = owner.memory["predictions"].tobytes()
    personal: PersonalModel = owner.memory["personal model"]
    is_kept = personal.differs_from_shared or personal.calibration
    sites = collect_site_attributes(owner.data.table) if owner.data.table else {}
    return OwnerOutput(owner.memory["result"], personal if is_kept else None, predictions, sites)


@step(id="pipeline.predict_test_set", discloses="nothing")
def predict_test_set(
    owner: Owner,
    fit: CalibratedFit,
    alternatives: Mapping[str, FittedPipeline],
    setup: ExperimentSetup,
    fold: int,
) -> Arrays:
    """Choose the owner's model, and store every setting's predictions for the test rows."""
    job, shared, test = owner.data.job, fit.shared, get_examples(owner, "test")
    local = fit_local_model(owner, setup, fold)
    personal, own = choose_personal_models(owner, fit, local)
    own_version = owner.memory["personalized"]
    if pretest_refit.needs_pretest_refit(job):
        own_version, personal, local = pretest_refit.refit_owner_models(
            owner, shared, personal, local
        )
    owner.memory["personal model"] = personal
    if personal.local_pipeline:
        owner.memory["local fit"] = local

    personalized = own_version.apply_to(shared)
    pipelines = {**alternatives, **owner_models.list_federated_pipelines(job, shared, personalized)}
    pipelines |= {"alone": local.pipeline} if local else {}
    learned = {
        name: pipeline for name, pipeline in pipelines.items() if not pipeline.model.is_naive
    }
    variants = job_resolution.get_method_variants(job)
    predictions = owner_models.predict_settings(owner, learned, jobs=variants)
    test_set = owner.data.build_test_set([shared.preprocessor])
    predictions = dict.fromkeys([*pipelines, "alone", "naive"], test_set.naive) | predictions
    members = {member: predictions[setting] for member, setting in _SETTINGS_BY_MEMBER.items()}
    for setting, model in ("federated", personal), ("alone", own):
        if model and model.weights is not None:
            predictions[setting] = mix_predictions(
                model.weights, members, test.get_direction_mask()
            )
    calibration = personal.calibration or shared.calibration
    predictions |= distribution_evaluation.evaluate_distribution(
        owner, calibration, predictions["federated"], test_set
    )

    estimator = shared.build_estimator(job)
    owner.memory[f"evaluation {fold}"] = FoldEvaluation(
        predictions=predictions,
        row_counts={split: len(get_examples(owner, split)) for split in _COUNTED_SPLITS},
        local_loss_curve=local.pipeline.model.loss_curve if local else None,
        has_personal_model=personal.differs_from_shared,
        explanation=estimator.explain_predictions(personalized.model, test),
        feature_importance=compute_permutation_importance(
            lambda sample: estimator.predict(personalized.model, sample),
            test,
            estimator.shape,
            job.seed,
        ),
        notes=local.notes if local else (),
    )
    return {}


@step(id="pipeline.score_test_set", discloses="which scores it has")
def score_test_set(
    owner: Owner, preprocessors: Sequence[Preprocessor], has_pooled: bool, owner_count: int
) -> Arrays:
    """Compute the owner's result over all folds, and flag the scores that it has."""
    if "result" not in owner.memory:
        folds = [owner.memory.pop(f"evaluation {fold}") for fold in range(len(preprocessors))]
        settings = list_compared_settings(owner.data.job, has_pooled)
        _store_result(owner, preprocessors, folds, settings, owner_count)
    if owner.data.job.privacy:
        return {}
    result: OwnerResult = owner.memory["result"]
    reply = {"personal": np.array(int(result.has_personal_model))}
    for metric, values in result.scores.items():
        reply[f"owners {metric}"] = ~np.isnan(values)
        reply[f"compared {metric}"] = ~np.isnan(values) & result.is_trained_alone
    return reply


@step(id="pipeline.sum_scores", discloses="scores")
def sum_scores(
    owner: Owner, published: Arrays, published_counts: Arrays, is_compared_only: bool
) -> Arrays:
    """Send the scores and verdict flags that enough owners have, as the two masks say.

    If `is_compared_only`, an owner that could not train alone sends only zeros.
    """
    result: OwnerResult = owner.memory["result"]
    is_included = result.is_trained_alone or not is_compared_only
    reply = {
        f"count {name}": flags & published_counts[name] & is_included
        for name, flags in compute_verdict_flags(result.verdicts, result.naive_verdicts).items()
    }
    if totals := owner.memory.get("totals"):
        return reply | totals
    for metric, values in result.scores.items():
        is_sent = published[metric] & ~np.isnan(values) & is_included
        reply |= {f"total {metric}": np.where(is_sent, values, 0), f"owners {metric}": is_sent}
    return reply


def _store_result(
    owner: Owner,
    preprocessors: Sequence[Preprocessor],
    folds: Sequence[FoldEvaluation],
    settings: list[str],
    owner_count: int,
) -> None:
    job, last_fold, fold_indices = owner.data.job, folds[-1], _select_scored_folds(folds)
    scored_folds = [folds[index] for index in fold_indices]
    is_trained_alone = all(fold.local_loss_curve is not None for fold in scored_folds)
    test_set = owner.data.build_test_set([preprocessors[index] for index in fold_indices])
    predictions = test_set.predict_baselines() | _concatenate_predictions(scored_folds, folds)
    if not is_trained_alone:
        # A placeholder, so that all owners' arrays have the same shape. It is masked below.
        predictions["alone"] = predictions["federated"]
    by_setting = {setting: predictions[setting] for setting in settings}
    for setting, predicted in by_setting.items():
        owner_models.validate_predictions(owner, setting, predicted)
    if totals := test_set.compute_totals(list(by_setting.values())):
        owner.memory["totals"] = totals
    scores = _compute_scores(test_set, predictions, settings)
    period_scores = compute_period_scores(
        test_set, predictions, partial(_compute_scores, settings=settings)
    )
    if not is_trained_alone:
        del predictions["alone"]
        for values in (*scores.values(), *period_scores.values()):
            values[settings.index("alone")] = np.nan

    parquet = io.BytesIO()
    if job.predictions:
        columns = distribution_evaluation.select_requested_columns(job, predictions)
        frame = test_set.to_frame(by_setting | columns)
        frame.with_columns(pl.when(is_trained_alone).then("alone")).write_parquet(parquet)
    owner.memory["predictions"] = np.frombuffer(parquet.getvalue(), np.uint8)
    report_data = test_set.build_report_data(
        distribution_evaluation.select_report_arrays(job, predictions)
    )
    notes = [*report_data.notes, *last_fold.notes]
    if skipped_count := len(folds) - len(scored_folds):
        notes.append(
            f"It could not train alone in {skipped_count} of {len(folds)} folds, so no setting is "
            "scored on its rows in those."
        )
    verdicts, naive_verdicts = _compute_verdicts(job, test_set, predictions, owner_count)
    owner.memory["result"] = OwnerResult(
        scores=scores,
        period_scores=period_scores,
        reliability=distribution_evaluation.count_reliability(job, test_set, predictions),
        verdicts=tuple(verdicts),
        naive_verdicts=tuple(naive_verdicts),
        row_counts=last_fold.row_counts,
        is_trained_alone=is_trained_alone,
        has_personal_model=any(fold.has_personal_model for fold in folds),
        local_loss_curve=last_fold.local_loss_curve or (),
        feature_importance=last_fold.feature_importance,
        explanation=last_fold.explanation,
        report_data=replace(report_data, notes=tuple(notes)),
    )


def _concatenate_predictions(
    scored_folds: Sequence[FoldEvaluation], folds: Sequence[FoldEvaluation]
) -> Arrays:
    """A fold without a distribution gets NaN, so that all owners have the same metrics."""
    names = dict.fromkeys(name for fold in folds for name in fold.predictions)
    by_fold = [fold.predictions for fold in scored_folds]
    return {
        name: np.concatenate(
            [arrays[name] if name in arrays else arrays["federated"] * np.nan for arrays in by_fold]
        )
        for name in names
    }


def _select_scored_folds(folds: Sequence[FoldEvaluation]) -> list[int]:
    """Return the folds that have a local model if they hold half of the test rows, else all."""
    trained = [index for index, fold in enumerate(folds) if fold.local_loss_curve is not None]
    row_counts = np.array([fold.row_counts["test"] for fold in folds])
    if trained and 2 * row_counts[trained].sum() >= row_counts.sum():
        return trained
    return list(range(len(folds)))


def _compute_verdicts(
    job: Job, test_set: TestSet, predictions: Arrays, owner_count: int
) -> tuple[list[Verdict], list[Verdict]]:
    """Return, by target, the verdicts on joining and those of `federated` against `naive`."""
    count = owner_count * len(job.target)
    against_naive = test_set.compute_verdicts(predictions["federated"], predictions["naive"], count)
    against_alone: Sequence[Verdict | None] = [None] * len(job.target)
    if "alone" in predictions:
        judged = predictions[get_task_capabilities(job).verdict_setting]
        against_alone = test_set.compute_verdicts(judged, predictions["alone"], count)
    return list(map(combine_verdicts, against_alone, against_naive, strict=True)), against_naive


def _compute_scores(test_set: TestSet, predictions: Arrays, settings: list[str]) -> Arrays:
    """Return each metric by setting, target and lead. Only `federated` has a distribution."""
    by_setting = [test_set.compute_scores(predictions[setting]) for setting in settings]
    scores = {metric: np.stack([row[metric] for row in by_setting]) for metric in by_setting[0]}
    distribution_scores = distribution_evaluation.compute_distribution_scores(test_set, predictions)
    for metric, values in distribution_scores.items():
        scores[metric] = np.full((len(settings), *values.shape), np.nan)
        scores[metric][settings.index("federated")] = values
    return scores
