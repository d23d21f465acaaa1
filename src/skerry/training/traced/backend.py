"""The trace cache. A trace is built on first use, and used only if it agrees with autograd."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from skerry.config.training import TrainingSettings
from skerry.datasets.examples import Examples
from skerry.training.backend import AutogradBackend, BatchingCapabilities
from skerry.training.batched_optimizer import (
    AutogradEvaluator,
    BatchedParameters,
    GradientEvaluator,
)
from skerry.training.data_loader import build_probe_batch
from skerry.training.learner import Learner
from skerry.training.losses import Loss
from skerry.training.probes import (
    create_probe_weights,
    detect_padding_support,
    is_close,
    run_probe,
    use_probe_weights,
)
from skerry.training.torch_compat import API_ERRORS, log_fallback_once
from skerry.training.torch_threads import MAX_TRACE_THREADS, ThreadCountTuner, lock_torch_state
from skerry.training.traced.batching import GradientTrace, TracedEvaluator
from skerry.training.traced.tracing import NotReplayableError, TraceTooLargeError

log = logging.getLogger("skerry.models.networks")  # the name in docs/networks.md

MAX_WORKING_SET_BYTES = 6 << 20
"""A group's working memory should fit in the CPU cache."""
GROUP_SIZES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128)
MIN_STEPS_PER_TRACE = 20
"""The number of one owner's steps that take about as long as building a trace."""
MAX_EVALUATOR_COUNT = 96
"""Beyond this, new shapes use autograd. Eviction would rebuild traces in every round."""


class TracedBackend(AutogradBackend):
    """A `GradientBackend` that replays traces, and uses autograd wherever tracing fails."""

    def __init__(self, module_parameters: BatchedParameters) -> None:
        super().__init__(module_parameters)
        self._parameters = {1: module_parameters}
        self._traces: dict[int, GradientTrace] = {}
        self._evaluators: dict[tuple[int, int], TracedEvaluator | None] = {}
        self._step_counts: Counter[int] = Counter()
        self._has_api_error = False

    def get_batched_evaluator(
        self, owner_count: int, examples: Examples, batch_size: int
    ) -> GradientEvaluator | None:
        group_size = next(size for size in GROUP_SIZES if size >= owner_count)
        key = group_size, batch_size
        if key not in self._evaluators and len(self._evaluators) < MAX_EVALUATOR_COUNT:
            if group_size not in self._parameters:
                self._parameters[group_size] = BatchedParameters(self.learner, group_size)
            parameters = self._parameters[group_size]
            self._evaluators[key] = self._try_tracing(
                lambda: self._build_verified_evaluator(parameters, examples, batch_size), examples
            )
        return self._evaluators.get(key)

    def get_single_evaluator(
        self, examples: Examples, batch_size: int, step_count: int
    ) -> GradientEvaluator:
        self._step_counts[batch_size] += step_count
        traceable = self.capabilities and self.capabilities.max_group_size
        if traceable and self._step_counts[batch_size] >= MIN_STEPS_PER_TRACE:
            traced = self.get_batched_evaluator(1, examples, batch_size)
            if traced:
                return traced
        return AutogradEvaluator(self.module_parameters)

    def _detect_capabilities(self, examples: Examples, batch_size: int) -> BatchingCapabilities:
        capabilities = self._try_tracing(
            lambda: self._inspect_trace(examples, batch_size), examples
        )
        if self._has_api_error:
            return super()._detect_capabilities(examples, batch_size)
        return capabilities or BatchingCapabilities()

    def _inspect_trace(self, examples: Examples, batch_size: int) -> BatchingCapabilities:
        """Derive the capabilities from a trace, and give a large module all threads."""
        learner = self.learner
        try:
            trace = self._get_trace(examples, batch_size)
        except TraceTooLargeError:
            learner.threads = None
            raise
        owner_bytes = TracedEvaluator(trace, self.module_parameters).working_bytes
        owner_bytes += learner.flat.nbytes
        max_bytes = MAX_WORKING_SET_BYTES * (1 if learner.device.type == "cpu" else 256)
        group_size = max(
            size for size in GROUP_SIZES if size == 1 or size * owner_bytes <= max_bytes
        )
        if group_size == 1:
            learner.threads = None
        uses_rng = bool(trace.random_ops)
        supports_padding = detect_padding_support(learner, trace.batch[0], uses_rng)
        return BatchingCapabilities(group_size, supports_padding, uses_rng)

    def _get_trace(self, examples: Examples, batch_size: int) -> GradientTrace:
        if batch_size not in self._traces:
            batch = build_probe_batch(self.learner, examples, batch_size)
            self._traces[batch_size] = GradientTrace(self.learner, batch)
        return self._traces[batch_size]

    def _build_verified_evaluator(
        self, parameters: BatchedParameters, examples: Examples, batch_size: int
    ) -> TracedEvaluator:
        learner, trace = self.learner, self._get_trace(examples, batch_size)
        traced = TracedEvaluator(trace, parameters)
        # Verify on other weights and examples than those of the recording.
        weights = create_probe_weights(learner, 1)
        other_batch = build_probe_batch(learner, examples, batch_size, start=1)
        pairs = list(zip(trace.batch, other_batch, strict=True))

        def compute_probe_gradients(evaluator: GradientEvaluator) -> list[Tensor]:
            group, count = evaluator.parameters, evaluator.parameters.owner_count
            group.write_slot("weights", weights)
            group.write_slot("buffers", learner.buffers.initial)
            batch = [torch.stack([recorded] * (count - 1) + [other]) for recorded, other in pairs]
            evaluator.load_batch(batch, range(count)[::-1])
            evaluator.compute_gradients()
            evaluator.accumulate_gradients("gradient", 0, 1)
            evaluator.accumulate_gradients("gradient", 1, 0.3)
            views = group.get_parameter_views("gradient")
            gradients = torch.cat([view.reshape(count, -1) for view in views], 1)
            return [gradients, *(buffer.to(gradients.dtype, copy=True) for buffer in group.buffers)]

        actual = compute_probe_gradients(traced)
        expected = compute_probe_gradients(AutogradEvaluator(self.module_parameters))
        tolerance = 3e-2 if learner.settings.mixed_precision else 1e-3
        if not all(
            is_close(a[-1], b[-1], tolerance) for a, b in zip(actual, expected, strict=True)
        ):
            raise RuntimeError(f"the trace differs from autograd by more than {tolerance}")
        if parameters.owner_count > 1 and learner.device.type == "cpu":
            with lock_torch_state(MAX_TRACE_THREADS):
                if all(map(torch.equal, compute_probe_gradients(traced), actual, strict=False)):
                    traced.thread_tuner = ThreadCountTuner()
        return traced

    def _try_tracing[T](self, build: Callable[[], T], examples: Examples) -> T | None:
        """Return the result of `build`, or None if the module or PyTorch does not support it."""
        if self._has_api_error:
            return None
        try:
            with use_probe_weights(self.learner):
                return build()
        except Exception as error:
            log.debug("Tracing failed, so autograd is used", exc_info=True)
            if self._is_api_error(error, examples):
                self._has_api_error = True
                log_fallback_once("the traced back end", error)
            return None

    def _is_api_error(self, error: Exception, examples: Examples) -> bool:
        """Return whether `error` comes from a change in PyTorch rather than from the module."""
        learner = self.learner
        if isinstance(error, NotReplayableError | TraceTooLargeError):
            return False
        # vmap raises NotImplementedError for some operations that modules legitimately use.
        if not isinstance(error, API_ERRORS) or isinstance(error, NotImplementedError):
            return not self._passes_self_test
        # If autograd fails too, the error is the module's, and training reports it.
        gradients = run_probe(
            learner, lambda: learner.compute_gradients(*build_probe_batch(learner, examples, 2))
        )
        return gradients is not None

    @cached_property
    def _passes_self_test(self) -> bool:
        """Whether a linear layer, which is always traceable, gives autograd's gradient."""
        with lock_torch_state(1):
            settings = TrainingSettings(device="cpu")
            learner = Learner(nn.Linear(2, 1).float(), Loss.from_name("squared"), settings)
            batch = [torch.rand(3, width, dtype=torch.float32) for width in (2, 1, 1)]

        def compare_gradients() -> bool:
            parameters = BatchedParameters(learner, 1)
            traced = TracedEvaluator(GradientTrace(learner, batch), parameters)
            evaluators: dict[str, GradientEvaluator] = {
                "actual": traced,
                "expected": AutogradEvaluator(parameters),
            }
            for slot, evaluator in evaluators.items():
                evaluator.load_batch([tensor[None] + 1 for tensor in batch], [0])
                evaluator.compute_gradients()
                evaluator.accumulate_gradients(slot, 0, 1)
            return is_close(parameters["actual"], parameters["expected"], 1e-3)

        return bool(run_probe(learner, compare_gradients))
