"""The interface through which the engine computes gradients, and its autograd implementation."""

from dataclasses import dataclass
from typing import Protocol

from skerry.datasets.examples import Examples
from skerry.training.batched_optimizer import (
    AutogradEvaluator,
    BatchedParameters,
    GradientEvaluator,
)
from skerry.training.data_loader import build_probe_batch
from skerry.training.probes import detect_padding_support, detect_rng_use, run_probe


@dataclass(frozen=True)
class BatchingCapabilities:
    """How a back end can batch one module. The defaults are safe for any module."""

    max_group_size: int = 0
    """The most owners in a batched evaluator, or 0 if there is no such evaluator."""
    supports_padding: bool = False
    """Whether to pad a partial batch with zero-weight examples."""
    uses_rng: bool = True
    """Whether the module may draw random numbers."""


class GradientBackend(Protocol):
    """Provides the gradient evaluators of one module. `examples` are sample data for probing it."""

    capabilities: BatchingCapabilities | None
    """None until they have been detected."""

    def get_capabilities(self, examples: Examples, batch_size: int) -> BatchingCapabilities:
        """Return `capabilities`, which the first call detects."""

    def get_batched_evaluator(
        self, owner_count: int, examples: Examples, batch_size: int
    ) -> GradientEvaluator | None:
        """Return an evaluator for at least `owner_count` owners, or None if there is none."""

    def get_single_evaluator(
        self, examples: Examples, batch_size: int, step_count: int
    ) -> GradientEvaluator:
        """Return an evaluator on the module's own parameters, for `step_count` steps."""


class AutogradBackend:
    """A `GradientBackend` that trains one owner at a time, using only public PyTorch APIs."""

    def __init__(self, module_parameters: BatchedParameters) -> None:
        self.module_parameters, self.learner = module_parameters, module_parameters.learner
        # A module with spatial weights runs different operations for each owner's region.
        self.capabilities = BatchingCapabilities() if self.learner.has_spatial_weights else None

    def get_capabilities(self, examples: Examples, batch_size: int) -> BatchingCapabilities:
        if self.capabilities is None:
            self.capabilities = self._detect_capabilities(examples, max(batch_size, 2))
        return self.capabilities

    def get_batched_evaluator(
        self, owner_count: int, examples: Examples, batch_size: int
    ) -> GradientEvaluator | None:
        return None

    def get_single_evaluator(
        self, examples: Examples, batch_size: int, step_count: int
    ) -> GradientEvaluator:
        return AutogradEvaluator(self.module_parameters)

    def _detect_capabilities(self, examples: Examples, batch_size: int) -> BatchingCapabilities:
        learner = self.learner

        def detect_padding_need() -> bool:
            # Dropout masks depend on the batch shape, so they match a batched run only if padded.
            x = build_probe_batch(learner, examples, batch_size)[0]
            return detect_rng_use(learner, x) and detect_padding_support(learner, x, uses_rng=True)

        return BatchingCapabilities(supports_padding=bool(run_probe(learner, detect_padding_need)))
