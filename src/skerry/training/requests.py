"""What the coordinator sends to owners in a round."""

from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np

from skerry.datasets.example_refs import ExamplesRef
from skerry.federation import OwnerContext
from skerry.storage.records import Record
from skerry.training import low_rank
from skerry.training.engine import TrainingEngine
from skerry.training.parameter_layout import TensorLayout


class EngineSpec(Record):
    """Identifies the network to train. It is sent with every request, so it must be small."""

    uses_fixed_point: ClassVar[bool] = True
    """Whether replies are rounded as for a secure sum, so that a simulation equals a hub's run."""

    @abstractmethod
    def get_engine(self, owner: OwnerContext) -> TrainingEngine:
        """Return the network's engine. Every step calls this, so the result must be cached."""


class InMemoryEngineSpec(EngineSpec, id="training.in_memory_engine_spec"):
    """For owners in this process, whose data is a mapping with the engine under "engine"."""

    uses_fixed_point = False

    def get_engine(self, owner: OwnerContext) -> TrainingEngine:
        return owner.data["engine"]


class RoundRequest(Record, id="training.round_request"):
    """The shared state from which owners train, or which they evaluate."""

    engine_spec: EngineSpec
    method: str
    examples: ExamplesRef
    round_index: int
    learning_rate: float
    weights: np.ndarray
    buffers: np.ndarray
    total_example_count: int
    """The weighted count over all owners, from which each computes its share."""
    control_variate: np.ndarray | None = None
    best_round: int | None = None
    """The round with the least validation loss so far. Set if owners have private weights."""
    weight_cache: Literal["off", "read", "write"] = "off"
    """Owners can store the weights that they evaluate, and read them for the next round."""
    energy_threshold: float | None = None
    """The fraction of each matrix's squared norm to send, if updates are low-rank factors."""
    ranks: np.ndarray | None = None
    """If set, `weights` holds the factors of the difference from the initial weights."""

    def decode_weights(self, layout: TensorLayout) -> np.ndarray:
        """Return the shared weights, reconstructed if they were sent as factors."""
        if self.ranks is None:
            return self.weights
        difference = low_rank.reconstruct_weights(layout, self.weights, self.ranks)
        return layout.initial[: layout.shared] + difference
