"""Each owner's local model on every owner's test rows, which only a simulation can compute."""

import numpy as np

from skerry.config import Job
from skerry.federation import InProcessFederation
from skerry.pipeline.fitting import ExperimentSetup, fit_local_model
from skerry.report.results import CrossOwnerScores
from skerry.tasks import create_task, get_task_capabilities
from skerry.tasks.base import TestSet

MAX_OWNER_COUNT = 40
"""The work grows as the square of the owner count, and a larger table would be unreadable."""


def evaluate_across_owners(
    job: Job, federation: InProcessFederation, setup: ExperimentSetup
) -> CrossOwnerScores | None:
    task, owner_count = create_task(job), len(federation.owners)
    if not 1 < owner_count <= MAX_OWNER_COUNT:
        return None
    datasets = {name: owner.data for name, owner in federation.members.items()}
    scores = np.full((len(job.target), owner_count, owner_count + 1), np.nan)
    test_sets: list[TestSet] = []
    for row, owner in enumerate(federation.members.values()):
        # These were fitted for the verdict, so they come from the checkpoints.
        fits = [fit_local_model(owner, setup, fold) for fold in range(task.splitter.fold_count)]
        pipelines = [fit.pipeline for fit in fits if fit]
        if len(pipelines) < len(fits):
            continue
        test_sets = test_sets or [
            dataset.build_test_set([pipeline.preprocessor for pipeline in pipelines])
            for dataset in (*datasets.values(), task.pool_datasets(datasets))
        ]
        by_owner = [
            [pipeline.predict_test_rows(job, dataset) for pipeline in pipelines]
            for dataset in datasets.values()
        ]
        pooled = [np.concatenate(fold) for fold in zip(*by_owner, strict=True)]
        for column, (test_set, folds) in enumerate(
            zip(test_sets, [*by_owner, pooled], strict=True)
        ):
            metrics = test_set.compute_scores(np.concatenate(folds))
            scores[:, row, column] = metrics[get_task_capabilities(task.job).metric][:, 0]
    return CrossOwnerScores(
        owners=tuple(datasets), by_owner=scores[..., :-1], pooled=scores[..., -1]
    )
