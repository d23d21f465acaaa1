"""Fitting a pipeline on one fold.

The same code gives `federated`, `alone` and `pooled`; only the federation differs.
"""

from copy import replace
from functools import partial

from skerry.config import Job
from skerry.datasets.base import DatasetStatistics, Preprocessor
from skerry.datasets.example_refs import (
    REFIT_EXAMPLES,
    TRAINING_EXAMPLES,
    ExamplesRef,
    set_preprocessor,
)
from skerry.errors import SkerryError
from skerry.federation import Federation, InProcessFederation, OwnerContext
from skerry.inference.fitted_pipeline import FittedPipeline, build_estimator
from skerry.inference.personal_inputs import select_personal_inputs
from skerry.models.base import FittedModel
from skerry.pipeline.class_weights import fit_class_weights
from skerry.pipeline.shared_columns import describe_unshared_columns
from skerry.storage.records import Record
from skerry.tasks import create_task
from skerry.tasks.base import AnyOwnerDataset

SPLIT_STAGE = "split"
"""A hub completes this stage before the rest, to compare the split with earlier runs' splits."""


class ExperimentSetup(Record, id="pipeline.experiment_setup"):
    """What all compared settings start from."""

    statistics: DatasetStatistics
    pretrained_model: FittedModel | None = None


class LocalFit(Record, id="pipeline.local_fit"):
    """What an owner learns by itself on one fold."""

    pipeline: FittedPipeline
    """With the personal model, if validation favoured it."""
    base_model: FittedModel
    personal_model: FittedModel | None
    notes: tuple[str, ...]


def prepare_experiment(job: Job, federation: Federation) -> ExperimentSetup:
    task = create_task(job)
    with federation.enter_phase("split"):
        split = federation.run_once(SPLIT_STAGE, partial(task.splitter.compute_split, federation))
    with federation.enter_phase("statistics"):
        compute_statistics = partial(task.featurizer.compute_statistics, federation, split)
        statistics = federation.run_once("statistics", compute_statistics)
    notes = (*describe_unshared_columns(job, len(federation.owners)), *statistics.notes)
    setup = ExperimentSetup(statistics=replace(statistics, notes=notes))
    if not job.pretrain:
        return setup
    with federation.enter_phase("pretraining"):
        model = federation.run_once("pretraining", partial(_pretrain_model, job, federation, setup))
    return replace(setup, pretrained_model=model)


def fit_fold(
    job: Job, federation: Federation, setup: ExperimentSetup, fold: int
) -> FittedPipeline | None:
    """Fit a preprocessor and a model, or return None if the owners have too few training rows."""

    def fit_pipeline() -> FittedPipeline | None:
        fit_preprocessor = partial(
            create_task(job).featurizer.fit, federation, setup.statistics, fold
        )
        preprocessor = federation.run_once("preprocessor", fit_preprocessor)
        return preprocessor and fit_model(job, federation, setup, preprocessor)

    return federation.run_once(f"fit {fold}", fit_pipeline)


def require_fit(
    job: Job, federation: Federation, setup: ExperimentSetup, fold: int
) -> FittedPipeline:
    """Return the result of `fit_fold`, or raise SkerryError if there is too little data."""
    if (pipeline := fit_fold(job, federation, setup, fold)) is None:
        featurizer = create_task(job).featurizer
        raise SkerryError(featurizer.format_insufficient_data_error(setup.statistics))
    return pipeline


def fit_model(
    job: Job, federation: Federation, setup: ExperimentSetup, preprocessor: Preprocessor
) -> FittedPipeline:
    """Install `preprocessor` at the owners, and fit the job's model on its examples."""
    request = {"preprocessor": preprocessor}
    federation.run_once("examples", partial(federation.sum, set_preprocessor, request))
    estimator = build_estimator(job, preprocessor)
    estimator.pretrained_model = setup.pretrained_model
    model = estimator.fit(federation, TRAINING_EXAMPLES)
    pipeline = FittedPipeline(preprocessor=preprocessor, model=model)
    return fit_class_weights(job, federation, pipeline)


def fit_local_model(
    owner: OwnerContext[AnyOwnerDataset], setup: ExperimentSetup, fold: int
) -> LocalFit | None:
    """Fit on the owner's rows only, with the same personalization that it gets after joining."""
    personal_inputs = select_personal_inputs(owner.data.job, owner.data.table)
    job = personal_inputs.extend_job(disable_privacy(owner.data.job))
    federation = owner.alone("alone", personal_inputs.extend_dataset(owner.data))

    def fit_and_personalize() -> LocalFit | None:
        statistics = setup.statistics
        notes: tuple[str, ...] = ()
        if personal_inputs.inputs:
            statistics, notes = create_task(job).featurizer.extend_statistics(
                federation, statistics, personal_inputs.inputs
            )
        pipeline = fit_fold(job, federation, replace(setup, statistics=statistics), fold)
        if pipeline is None:
            return None
        base = model = pipeline.model
        member = federation.members[owner.name]
        if personal := pipeline.build_estimator(job).personalize(member, TRAINING_EXAMPLES, base):
            model = replace(personal, loss_curve=base.loss_curve)
        pipeline = replace(pipeline, model=model, personal_inputs=personal_inputs)
        return LocalFit(pipeline=pipeline, base_model=base, personal_model=personal, notes=notes)

    return federation.run_once(f"local {fold}", fit_and_personalize)


def refit_local_model(
    owner: OwnerContext[AnyOwnerDataset], scored: LocalFit, examples: ExamplesRef = REFIT_EXAMPLES
) -> FittedModel:
    """Fit the current fold's local model again on `examples`."""
    federation = owner.alone("alone", scored.pipeline.personal_inputs.extend_dataset(owner.data))
    estimator = scored.pipeline.build_estimator(owner.data.job)

    def refit_model() -> FittedModel:
        base = estimator.refit_quickly(federation, examples, scored.base_model)
        if scored.personal_model is None:
            return base
        member = federation.members[owner.name]
        return estimator.personalize(member, examples, base, scored.personal_model) or base

    fold = scored.pipeline.preprocessor.fold
    key = "refit" if examples.split == "all" else f"refit {examples.split} {fold}"
    return federation.run_once(key, refit_model)


def create_pooled_federation(
    job: Job, federation: InProcessFederation, key: str
) -> InProcessFederation:
    """Return a federation of one owner that holds the rows of all of `federation`'s owners."""
    datasets = {name: owner.data for name, owner in federation.members.items()}
    members = {"pooled": create_task(job).pool_datasets(datasets)}
    return InProcessFederation(members, federation.checkpoints, federation.watcher, key)


def disable_privacy(job: Job) -> Job:
    """Return the job for `alone` and `pooled`, where nothing is sent and so no noise is needed."""
    return job.replace(privacy=None, epsilon=None) if job.privacy else job


def _pretrain_model(job: Job, federation: Federation, setup: ExperimentSetup) -> FittedModel:
    """Fit on the job's public data, at the coordinator."""
    dataset, statistics = create_task(job).create_pretraining_dataset(setup.statistics)
    central = InProcessFederation(
        {"public": dataset}, federation.checkpoints, federation.watcher, "/pretrain"
    )
    with central.enter_phase("pretraining"):
        pipeline = fit_fold(dataset.job, central, ExperimentSetup(statistics=statistics), 0)
    if pipeline is None:
        raise SkerryError(
            f"{job.pretrain} has too few steps from before the owners' validation period. Later "
            "ones are left out, as they would give away the weather that is scored."
        )
    return pipeline.model
