"""Each owner's contribution to the others. It needs all test rows, so only a simulation has it."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from skerry.config import Job
from skerry.federation import InProcessFederation
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.pipeline.fitting import ExperimentSetup, fit_fold
from skerry.tasks import create_task
from skerry.tasks.base import AnyOwnerDataset


def compute_contributions(
    job: Job, federation: InProcessFederation, setup: ExperimentSetup
) -> dict[str, float | None]:
    """Return, by owner, the mean fraction of the others' error that its rows remove."""
    datasets = {name: owner.data for name, owner in federation.members.items()}
    if len(datasets) < 2:
        return dict.fromkeys(datasets)

    def create_subset(members: Mapping[str, AnyOwnerDataset], key: str) -> InProcessFederation:
        return InProcessFederation(members, federation.checkpoints, federation.watcher, key)

    def fit_folds(subset: InProcessFederation) -> list[FittedPipeline]:
        folds = range(create_task(job).splitter.fold_count)
        with subset.enter_phase("contribution"):
            pipelines = [fit_fold(job, subset, setup, fold) for fold in folds]
        return list(filter(None, pipelines)) if all(pipelines) else []

    def predict_folds(pipelines: Sequence[FittedPipeline], owner: str) -> np.ndarray:
        return np.concatenate([fold.predict_test_rows(job, datasets[owner]) for fold in pipelines])

    full_pipelines = fit_folds(create_subset(datasets, "/contribution"))
    preprocessors = [pipeline.preprocessor for pipeline in full_pipelines]
    test_sets = {name: dataset.build_test_set(preprocessors) for name, dataset in datasets.items()}
    full_predictions = {name: predict_folds(full_pipelines, name) for name in datasets}

    def compute_mean_gain(subset: InProcessFederation) -> float | None:
        pipelines, gains = fit_folds(subset), list[float]()
        for name in subset.owners:
            predicted = predict_folds(pipelines, name) if pipelines else test_sets[name].naive
            verdicts = test_sets[name].compute_verdicts(full_predictions[name], predicted)
            gains += [verdict.gain for verdict in verdicts if verdict.gain is not None]
        return float(np.mean(gains)) if gains else None

    contributions = {}
    for owner in datasets:
        others = {name: dataset for name, dataset in datasets.items() if name != owner}
        subset = create_subset(others, f"/contribution/{owner!r}")
        contributions[owner] = subset.run_once("gain", partial(compute_mean_gain, subset))
    return contributions
