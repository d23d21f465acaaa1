"""A trial: one job fitted with one seed, and scored on validation and test rows."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np

from skerry.config import Job
from skerry.config.fingerprint import compute_job_fingerprint
from skerry.datasets.base import Preprocessor
from skerry.errors import SkerryError
from skerry.federation import (
    CheckpointStore,
    Federation,
    InProcessFederation,
    ProgressCallback,
    ProgressEvent,
)
from skerry.pipeline import trial_scores
from skerry.pipeline.fitting import (
    ExperimentSetup,
    create_pooled_federation,
    disable_privacy,
    fit_fold,
    fit_model,
    prepare_experiment,
)
from skerry.pipeline.simulation_backends import SimulationBackend, compute_preprocessing_key
from skerry.report.ranking import TrialResult
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks import create_task, get_task_capabilities


class _Preprocessing(Record, id="pipeline.trial_preprocessing"):
    setup: ExperimentSetup
    preprocessors: tuple[Preprocessor, ...]
    """By fold."""


class _TrialFold(Record, id="pipeline.trial_fold"):
    score_sums: Arrays
    loss_curve: tuple[float, ...]
    parameter_counts: tuple[int, int]
    costs: np.ndarray


@dataclass(frozen=True)
class Trial:
    job: Job
    """Resolved."""
    backend: SimulationBackend
    checkpoints: CheckpointStore

    def validate_job(self) -> None:
        """Run up to the first round, by which every reason to refuse the job has been checked."""
        if self.checkpoints.get(f"result {self._checkpoint_key}") is None:
            with suppress(_FirstRoundReachedError):
                self._train_folds(_abort_at_first_round)

    def train_and_score(self, callback: ProgressCallback) -> TrialResult:
        return self._run_once("result", partial(self._train_folds, callback))

    def score_baselines(self, callback: ProgressCallback) -> TrialResult:
        """Score each owner alone and, if all rows are in this process, pooled training."""
        job, key, preprocessing = self.job, self._checkpoint_key, self._get_preprocessing()

        def score_folds() -> TrialResult:
            federation = self.backend.create_federation(
                job, self.checkpoints, callback, f"{key} beside"
            )
            folds = []
            for fold, preprocessor in enumerate(preprocessing.preprocessors):
                pooled = None
                if isinstance(federation, InProcessFederation):
                    pooled_federation = create_pooled_federation(job, federation, f"{key} pooled")
                    pooled = fit_fold(
                        disable_privacy(job), pooled_federation, preprocessing.setup, fold
                    )
                request = {
                    "preprocessor": preprocessor,
                    "setup": preprocessing.setup,
                    "pooled": pooled,
                }
                score = partial(federation.sum, trial_scores.score_baseline_models, request)
                folds.append(federation.run_once(str(fold), score))
            return TrialResult(scores=trial_scores.aggregate_fold_scores(folds)[0])

        return self._run_once("baselines", score_folds)

    @property
    def _checkpoint_key(self) -> str:
        # A linear forecast uses no randomness, so one seed's result serves for all.
        is_deterministic = self.job.model == "linear" and get_task_capabilities(self.job).is_timed
        return _compute_short_digest(compute_job_fingerprint(self.job, ["seed"] * is_deterministic))

    def _run_once(self, name: str, work: Callable[[], TrialResult]) -> TrialResult:
        """Checkpoint the result of `work`. A variant that fails must not stop the others."""
        trial_key = self._checkpoint_key
        key = f"{name} {trial_key}"
        if self.checkpoints.get(key) is None:
            try:
                result = work()
            except SkerryError as error:
                if type(error) is not SkerryError:
                    raise  # The disk or the cluster failed, so a resumed run tries again.
                result = TrialResult(failure_message=str(error))
            obsolete_keys = [
                other
                for other in self.checkpoints.get_by_prefix("")
                if trial_key in other and not other.startswith(("result ", "traffic:"))
            ]
            self.checkpoints.put({**dict.fromkeys(obsolete_keys), key: result})
        return self.checkpoints.get(key)

    def _get_preprocessing(self) -> _Preprocessing:
        """Return what all trials on the same examples share, computing it only once."""
        key = _compute_short_digest(compute_preprocessing_key(self.job))
        if self.checkpoints.get(key) is None:
            self.checkpoints.put({key: self._fit_preprocessors()})
        return self.checkpoints.get(key)

    def _fit_preprocessors(self) -> _Preprocessing:
        task = create_task(self.job)
        federation = self.backend.create_federation(self.job, CheckpointStore(), None)
        setup, preprocessors = prepare_experiment(self.job, federation), []
        for fold in range(task.splitter.fold_count):
            if (preprocessor := task.featurizer.fit(federation, setup.statistics, fold)) is None:
                raise SkerryError(task.featurizer.format_insufficient_data_error(setup.statistics))
            preprocessors.append(preprocessor)
        request = {"preprocessor": preprocessors[0]}
        if not federation.sum(trial_scores.count_validation_rows, request)["rows"]:
            raise SkerryError("This split leaves no validation rows to rank on. Choose another.")
        return _Preprocessing(setup=setup, preprocessors=tuple(preprocessors))

    def _train_folds(self, callback: ProgressCallback) -> TrialResult:
        job, key, preprocessing = self.job, self._checkpoint_key, self._get_preprocessing()
        federation = self.backend.create_federation(job, self.checkpoints, callback, key)

        def train_fold(fold: int, preprocessor: Preprocessor) -> _TrialFold:
            tracker = _CostTracker(federation, f"{key} costs {fold}")
            federation.watcher = tracker.wrap_callback(callback)
            fit = partial(fit_model, job, federation, preprocessing.setup, preprocessor)
            shared = federation.run_once("fit", fit)
            federation.watcher = callback
            costs = federation.run_once("costs", tracker.get_costs)
            return _TrialFold(
                score_sums=federation.sum(trial_scores.score_trial_model, {"shared": shared}),
                loss_curve=shared.model.loss_curve,
                parameter_counts=(
                    shared.model.parameter_count,
                    shared.model.count_shared_parameters(),
                ),
                costs=costs,
            )

        folds = [
            federation.run_once(f"fold {fold}", partial(train_fold, fold, preprocessor))
            for fold, preprocessor in enumerate(preprocessing.preprocessors)
        ]
        curve = np.array(folds[0].loss_curve, np.float64)
        schema = create_task(job).featurizer.get_example_schema(preprocessing.preprocessors[0])
        if schema.loss == "squared":
            curve = _rescale_losses(curve, folds[0].score_sums, job)
        scores, checksums = trial_scores.aggregate_fold_scores([fold.score_sums for fold in folds])
        return TrialResult(
            scores=scores,
            cell_checksums=checksums,
            notes=preprocessing.setup.statistics.notes,
            parameter_counts=folds[0].parameter_counts,
            curve=curve,
            costs=folds[0].costs,
        )


class _FirstRoundReachedError(Exception):
    pass


def _abort_at_first_round(event: ProgressEvent) -> None:
    if event.method is not None:
        raise _FirstRoundReachedError


class _CostTracker:
    """The cumulative rounds, bytes and seconds of a fit after each round. It survives a resume."""

    def __init__(self, federation: Federation, key: str) -> None:
        self._federation, self._key = federation, key
        saved = federation.checkpoints.get(key)
        self._samples = list(saved["samples"]) if saved else [self._sample_counters(0.0)]
        self._start_time = perf_counter() - (saved["seconds"] if saved else 0)

    def wrap_callback(self, callback: ProgressCallback) -> ProgressCallback:
        def record_costs(event: ProgressEvent) -> None:
            sample = self._sample_counters(perf_counter() - self._start_time)
            if sample[0] > self._samples[-1][0]:
                self._samples.append(sample)
            saved = {"samples": list(self._samples), "seconds": sample[2]}
            self._federation.checkpoints.put({self._key: saved})
            callback(event)

        return record_costs

    def get_costs(self) -> np.ndarray:
        """Return a row for each round, and a last one for the whole fit."""
        samples = np.array(
            [*self._samples, self._sample_counters(perf_counter() - self._start_time)]
        )
        return samples[1:] - samples[0]

    def _sample_counters(self, seconds: float) -> list[float]:
        federation = self._federation
        bytes_up = sum(sum(by_owner.values()) for by_owner in federation.bytes_up.values())
        return [federation.rounds, bytes_up + federation.bytes_down, seconds]


def _rescale_losses(losses: np.ndarray, score_sums: Arrays, job: Job) -> np.ndarray:
    """Scale squared `losses` so that their minimum is the first target's validation RMSE."""
    # Owners measure the loss with their private parameters, which the shared model lacks.
    setting = "federated" if job.private else "shared"
    squares, cell_count = score_sums[f"score valid {setting} rmse"][:, 0]
    return np.sqrt(losses / (losses.min(initial=np.inf) or 1) * squares / max(cell_count, 1))


def _compute_short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
