"""Runtime checks that a custom model's predictions depend only on each input row."""

import threading
import weakref
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from skerry.datasets.example_refs import ExamplesRef
from skerry.datasets.examples import ArrayExamples, Examples, UnscaledExamples
from skerry.errors import SkerryError
from skerry.federation import Federation
from skerry.models.base import Estimator, FittedModel
from skerry.models.custom.records import takes_unscaled_examples
from skerry.models.custom.runner import ModelRunner

MEAN_CALLS_PER_SANDBOX, MEAN_SANDBOX_LIFETIME_SECONDS = 500, 600
"""The mean interval between sandbox restarts, in calls and in seconds."""
_MIN_SYNTHETIC_ROW_COUNT, _REPEATED_ROW_COUNT, _PROBE_COUNT = 7, 16, 4
_JITTER_STD = 0.05  # standard deviations
_RELATIVE_JITTER_STD = 0.001  # for unscaled inputs, whose sign and range it must preserve
_ROUNDING_TOLERANCE = 1e-4  # allows for float32 sums in a different order


class NondeterministicModelError(SkerryError):
    pass


class _Rows(NamedTuple):
    inputs: np.ndarray
    template_indices: np.ndarray
    """The request's row from which each is derived, or -1 for a probe."""

    def select_rows(self, index: slice | np.ndarray) -> _Rows:
        return _Rows(self.inputs[index], self.template_indices[index])

    def append_rows(self, other: _Rows) -> _Rows:
        return _Rows(*map(np.concatenate, zip(self, other, strict=True)))


class DeterminismGuard(Estimator[FittedModel]):
    """Shuffles each request with synthetic rows, then predicts a sample again and compares."""

    def __init__(self, estimator: Estimator[Any]) -> None:
        super().__init__(estimator.job, estimator.shape)
        self._estimator, self._lock = estimator, threading.Lock()
        self._runner = ModelRunner(estimator.job.replace(sandbox=True))
        weakref.finalize(self, self._runner.close)
        self._rng = np.random.default_rng()  # OS entropy: the job's author knows its seed
        self._probes = self._rng.normal(size=(_PROBE_COUNT, self.shape.inputs)).astype(np.float32)
        self._probe_predictions: dict[int, np.ndarray] = {}
        self._restart_time, self._failure_reason = 0.0, ""

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: FittedModel | None = None
    ) -> FittedModel:
        return self._estimator.fit(federation, examples, scored)

    def predict(self, model: FittedModel, examples: Examples) -> np.ndarray:
        if not len(examples):
            return np.empty((0, self.shape.outputs), np.float32)
        unscaled = examples.unscaled if takes_unscaled_examples(model) else None
        x = (unscaled or examples).get_inputs()
        # Only a missing value is valid in every unscaled column.
        probes = np.full((1, x.shape[1]), np.nan, np.float32) if unscaled else self._probes
        request = _Rows(x, np.arange(len(x)))
        with self._lock, self._runner.set_active():
            if self._failure_reason:
                raise NondeterministicModelError(self._failure_reason)
            if monotonic() > self._restart_time or self._rng.random() < 1 / MEAN_CALLS_PER_SANDBOX:
                self._runner.close()
                self._restart_time = monotonic() + self._rng.exponential(
                    MEAN_SANDBOX_LIFETIME_SECONDS
                )
            batch = request.append_rows(self._generate_synthetic_rows(request, unscaled))
            predictions, probe_predictions = self._predict_shuffled_rows(
                model, batch, _Rows(probes, np.full(len(probes), -1)), unscaled
            )
            # Probes persist across sandbox restarts, which detects a model that memoizes outputs.
            self._verify_predictions_match(
                self._probe_predictions.setdefault(id(model), probe_predictions),
                probe_predictions,
                "an earlier call's",
            )
            sample_indices = self._rng.permutation(len(batch.inputs))[:_REPEATED_ROW_COUNT]
            repeated, _ = self._predict_shuffled_rows(
                model,
                batch.select_rows(sample_indices),
                self._generate_synthetic_rows(
                    request.select_rows(slice(_REPEATED_ROW_COUNT)), unscaled
                ),
                unscaled,
            )
            self._verify_predictions_match(predictions[sample_indices], repeated, "the same")
        return predictions[: len(x)]

    def _generate_synthetic_rows(self, rows: _Rows, unscaled: UnscaledExamples | None) -> _Rows:
        row_count = len(rows.inputs)
        count = _MIN_SYNTHETIC_ROW_COUNT + self._rng.integers(
            _MIN_SYNTHETIC_ROW_COUNT + row_count // 10
        )
        templates, indices = rows.select_rows(self._rng.integers(row_count, size=count))
        jitter_std = _RELATIVE_JITTER_STD * templates if unscaled else _JITTER_STD
        # An indicator that is neither 0 nor 1 would reveal a synthetic row.
        noise = self._rng.normal(size=templates.shape) * (templates != templates.round())
        return _Rows((templates + jitter_std * noise).astype(np.float32), indices)

    def _predict_shuffled_rows(
        self, model: FittedModel, rows: _Rows, extra_rows: _Rows, unscaled: UnscaledExamples | None
    ) -> list[np.ndarray]:
        """Predict `rows` and `extra_rows` in one shuffled batch, and return both results."""
        batch = rows.append_rows(extra_rows)
        order = self._rng.permutation(len(batch.inputs))
        x, indices = batch.select_rows(order)
        examples = (
            unscaled.replace_rows(x, indices)
            if unscaled
            else ArrayExamples(x, np.empty((len(x), 0)))
        )
        predictions = self._estimator.predict(model, examples)
        return np.split(predictions[order.argsort()], [len(rows.inputs)])

    def _verify_predictions_match(
        self, expected: np.ndarray, actual: np.ndarray, row_description: str
    ) -> None:
        if not np.allclose(
            expected, actual, 0, _ROUNDING_TOLERANCE * (1 + abs(expected).max()), equal_nan=True
        ):
            self._runner.close()
            self._failure_reason = (
                f"The model answered {row_description} rows differently in another batch, so "
                "it was taken offline."
            )
            raise NondeterministicModelError(self._failure_reason)
