"""Typed progress events of a federation."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ProgressEvent:
    phase: str | None = None
    """The name given to the innermost `Federation.enter_phase`."""
    owner: str | None = None
    """The owner, if the federation came from `OwnerContext.alone`."""
    method: str | None = None
    """The key given to `Federation.run_rounds`, or None for an event of any other origin."""
    completed_rounds: int = 0
    max_rounds: int = 1
    """Equals `completed_rounds` in the final event, even after early stopping."""
    validation_loss: float | None = None
    """The loss of the last completed round, if the method reports one."""


ProgressCallback = Callable[[ProgressEvent], None]


@dataclass
class ProgressReporter:
    """Sends events to `callback`, labelled with the current `phase` and `owner`."""

    callback: ProgressCallback | None = None
    phase: str | None = None
    owner: str | None = None

    def send_event(
        self,
        completed_rounds: int,
        max_rounds: int,
        method: str | None = None,
        validation_loss: float | None = None,
    ) -> None:
        if self.callback:
            self.callback(
                ProgressEvent(
                    self.phase, self.owner, method, completed_rounds, max_rounds, validation_loss
                )
            )
