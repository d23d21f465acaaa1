"""What the coordinator keeps between the rounds of training a network."""

import numpy as np

from skerry.federation import LoggedRoundState
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays


class RoundLog(Record, id="training.round_log"):
    round_number: int
    """It counts from 1."""
    learning_rate: float
    relative_change: float
    """The norm of the round's change in the weights, divided by the norm of the weights."""
    validation_loss: float | None = None
    skill: tuple[float, ...] = ()
    """On grids, each target's validation ACC."""


class Snapshot(Record, id="training.snapshot"):
    """The shared vectors after `completed_rounds`."""

    weights: np.ndarray
    buffers: np.ndarray
    completed_rounds: int = 0
    validation_loss: float | None = None

    def get_vectors(self) -> Arrays:
        return {"weights": self.weights, "buffers": self.buffers}


class TrainerState(LoggedRoundState[RoundLog], id="training.trainer_state"):
    current: Snapshot
    """What the next round trains from."""
    best: Snapshot
    """The result: the snapshot with the least validation loss, or without validation the last."""
    moving_average: Snapshot | None = None
    """Set with `averaging`. It is evaluated in place of `current`."""
    server_moments: Arrays
    control_sum: np.ndarray | None = None
    """The sum of all rounds' aggregated `control` updates."""
    total_example_count: int = 1
    has_validation: bool = False
    initial_loss: float | None = None
    """The validation loss before the first round."""

    def get_validation_loss(self) -> float | None:
        return self.entry.validation_loss if self.entry else None
