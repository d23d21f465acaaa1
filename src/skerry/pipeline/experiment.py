"""A run at the coordinator. It is the same in a simulation and on a hub."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import replace
from dataclasses import field
from functools import partial
from itertools import compress

import numpy as np

from skerry.config import Job
from skerry.datasets.base import Preprocessor
from skerry.datasets.example_refs import REFIT_EXAMPLES
from skerry.errors import format_list
from skerry.evaluation.verdict import COMPARED_VERDICTS, SHORT_TEST, UNPROVEN_SKILL
from skerry.federation import Federation
from skerry.federation.threads import limit_blas_threads
from skerry.inference.fitted_pipeline import FittedPipeline
from skerry.pipeline import (
    job_resolution,
    memorization_check,
    owner_evaluation,
    personalization,
    pretest_refit,
)
from skerry.pipeline.fitting import (
    ExperimentSetup,
    disable_privacy,
    prepare_experiment,
    require_fit,
)
from skerry.pipeline.period_scores import aggregate_period_scores
from skerry.pipeline.progress import format_fold_phase
from skerry.report.results import RunResult
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays, count_state_bytes
from skerry.tasks import create_task


class ExperimentResult(Record, id="pipeline.experiment_result"):
    run_result: RunResult
    pipeline: FittedPipeline | None
    """The shared model to save. None for an author that gets no weights."""
    parameter_count: int
    shared_parameter_count: int
    seconds: float = 0


class _FoldResult(Record, id="pipeline.fold_result"):
    pipeline: FittedPipeline
    loss_curves: dict[str, list[float]]
    skill_curves: dict[str, list[list[float]]]


class _MeanScores(Record, id="pipeline.mean_scores"):
    scores: Arrays
    period_scores: Arrays = field(default_factory=dict)
    verdict_counts: Arrays = field(default_factory=dict)
    personal_model_count: int = 0
    notes: tuple[str, ...] = ()


def run_experiment(
    job: Job, federation: Federation, pooled: Federation | None = None
) -> ExperimentResult:
    """Run a resolved job, and leave each owner's own result in its memory.

    `pooled` is a federation of one owner that holds all rows, which only a simulation has.
    """
    with limit_blas_threads():
        setup = prepare_experiment(job, federation)
        folds, fold_count = [], create_task(job).splitter.fold_count
        for fold in range(fold_count):
            phase = format_fold_phase(fold, fold_count)
            with federation.enter_phase(phase) if fold_count > 1 else nullcontext():
                run_fold = partial(_run_fold, job, federation, pooled, setup, fold)
                folds.append(federation.run_once(f"fold {fold}", run_fold))
        preprocessors = [fold.pipeline.preprocessor for fold in folds]
        with federation.enter_phase("scoring"):
            means = federation.run_once(
                "scores", partial(_aggregate_scores, job, federation, preprocessors, bool(pooled))
            )
        pipeline, memorizing_owner_count = folds[-1].pipeline, 0
        # A private job has spent its budget, and sends nothing more.
        if job.refit and not job.privacy:
            with federation.enter_phase("refit"):
                pipeline = federation.run_once(
                    "refit", partial(_refit_pipeline, job, federation, pipeline)
                )
        if job.has_custom_code and not job.privacy:
            memorizing_owner_count = memorization_check.count_memorizing_owners(
                federation, pipeline
            )

    statistics, model = setup.statistics.strip_training_sums(), pipeline.model
    run_result = RunResult(
        owners=tuple(federation.owners),
        statistics=replace(statistics, notes=(*statistics.notes, *means.notes)),
        settings=tuple(owner_evaluation.list_compared_settings(job, bool(pooled))),
        scores=means.scores,
        period_scores=means.period_scores,
        verdict_counts=means.verdict_counts,
        personal_model_count=means.personal_model_count,
        loss_curves=folds[-1].loss_curves,
        skill_curves=folds[-1].skill_curves,
        traffic=federation.get_traffic(),
        memorizing_owner_count=memorizing_owner_count,
    )
    return ExperimentResult(
        run_result=run_result,
        pipeline=pipeline.strip_training_sums(),
        parameter_count=model.parameter_count,
        shared_parameter_count=model.count_shared_parameters(),
    )


def _run_fold(
    job: Job, federation: Federation, pooled: Federation | None, setup: ExperimentSetup, fold: int
) -> _FoldResult:
    """Fit every setting on one fold, and have the owners predict their test rows."""

    def fit_setting(setting: str, setting_job: Job) -> FittedPipeline:
        with federation.enter_phase(setting):
            return federation.run_once(
                setting, partial(require_fit, setting_job, federation, setup, fold)
            )

    variants = job_resolution.get_method_variants(job)
    alternatives = {setting: fit_setting(setting, variant) for setting, variant in variants.items()}
    # Last, as personalization needs what this fit leaves in the owners' memory.
    shared = fit_setting("federated", job)
    fit = personalization.calibrate_and_personalize(job, federation, shared, setup, fold)
    if pooled:
        with pooled.enter_phase("pooled"):
            alternatives["pooled"] = require_fit(disable_privacy(job), pooled, setup, fold)
            if pretest_refit.needs_pretest_refit(job):
                alternatives["pooled"] = pretest_refit.refit_pooled_pipeline(
                    job, pooled, alternatives["pooled"]
                )

    def predict_test_sets() -> Arrays:
        # Only a simulation hands out the pooled model, so it does not count as traffic.
        pooled_size = count_state_bytes(alternatives.get("pooled"))
        federation.bytes_down -= pooled_size * len(federation.owners)
        request = {"fit": fit, "alternatives": alternatives, "setup": setup, "fold": fold}
        return federation.sum(owner_evaluation.predict_test_set, request)

    with federation.enter_phase("scoring"):
        federation.run_once("predictions", predict_test_sets)
    models = {name: fit.model for name, fit in {"federated": shared, **alternatives}.items()}
    return _FoldResult(
        pipeline=fit.shared,
        loss_curves={name: list(model.loss_curve) for name, model in models.items()},
        skill_curves={
            name: list(map(list, model.skill_curve))
            for name, model in models.items()
            if model.skill_curve
        },
    )


def _aggregate_scores(
    job: Job, federation: Federation, preprocessors: Sequence[Preprocessor], has_pooled: bool
) -> _MeanScores:
    """Return the mean scores and verdict counts, except those of fewer than `min_owners` owners.

    All settings' means are over the same owners: those that trained alone if they are enough, and
    otherwise all owners, with no mean of `alone`.
    """
    owner_count = len(federation.owners)
    request = {"preprocessors": preprocessors, "has_pooled": has_pooled, "owner_count": owner_count}
    counts = federation.sum(owner_evaluation.score_test_set, request)
    if job.privacy:
        return _MeanScores(scores={})
    task, threshold = create_task(job), job.get_owner_threshold(owner_count)
    alone_index = owner_evaluation.list_compared_settings(job, has_pooled).index("alone")
    # By target, the owners that have a score of `naive`, and those of them that trained alone.
    tested, compared = (
        counts[f"{group} {task.capabilities.loss_metric}"][0, :, 0]
        for group in ("owners", "compared")
    )
    uncompared_count = int((tested - compared).max())
    # A grid's scores are over the whole domain, so no region can be left out.
    is_compared_only = not task.capabilities.is_gridded and bool(
        ((compared >= threshold) | (tested < threshold)).all()
    )
    withholds_alone = uncompared_count > 0 and not is_compared_only
    prefix = "compared " if is_compared_only else "owners "
    published = {
        key.removeprefix(prefix): count >= threshold
        for key, count in counts.items()
        if key.startswith(prefix)
    }
    for mask in published.values():
        mask[alone_index] &= not withholds_alone
    published_counts = dict.fromkeys(COMPARED_VERDICTS, compared >= threshold)
    published_counts |= dict.fromkeys([SHORT_TEST, UNPROVEN_SKILL], tested >= threshold)
    totals = federation.sum(
        owner_evaluation.sum_scores,
        {
            "published": published,
            "published_counts": published_counts,
            "is_compared_only": is_compared_only,
        },
    )
    verdict_counts = {name: totals.pop(f"count {name}") for name in published_counts}
    scores, metric, notes = task.compute_overall_scores(totals), task.capabilities.metric, []
    if withholds_alone:
        for values in scores.values():
            values[alone_index] = np.nan
    if uncompared_count:
        effect = (
            "alone has no overall score" if withholds_alone else "every mean is over the others"
        )
        notes.append(
            f"{uncompared_count} of {owner_count} owners had too few rows to train alone, so "
            f"{effect}."
        )
    is_withheld = (counts[f"owners {metric}"] > 0) & np.isnan(scores[metric])
    if targets := list(compress(job.target, is_withheld[0, :, 0])):
        notes.append(
            f"The mean {metric.upper()} of {format_list(targets)} is withheld: fewer than "
            f"{threshold} owners have that score (--min-owners)."
        )
    period_scores = {}
    if job.folds and task.capabilities.is_series:
        period_scores = aggregate_period_scores(federation, published, is_compared_only, threshold)
    return _MeanScores(
        scores=scores,
        period_scores=period_scores,
        verdict_counts=verdict_counts,
        personal_model_count=int(counts["personal"]),
        notes=tuple(notes),
    )


def _refit_pipeline(job: Job, federation: Federation, scored: FittedPipeline) -> FittedPipeline:
    """Fit the scored hyperparameters on all rows, at the coordinator and then at each owner."""
    refit_model = partial(scored.build_estimator(job).fit, federation, REFIT_EXAMPLES, scored.model)
    refitted = replace(scored, model=federation.run_once("all", refit_model))
    federation.sum(personalization.refit_personal_model, {"shared": refitted})
    return refitted
