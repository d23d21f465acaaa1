"""Base classes for the state that a method carries from round to round."""

from skerry.storage.records import Record


class RoundState(Record):
    done: bool = False
    """Set to stop before the method's maximum number of rounds."""

    def get_validation_loss(self) -> float | None:
        """Return the validation loss of the round that produced this state, if it has one."""
        return None


class LoggedRoundState[E](RoundState):
    """A state with a log, which is stored by entry so that checkpoints have a constant size."""

    entry: E | None = None
    """Set by `run_round`, and visible to `get_validation_loss`. None in the next round's input."""
    entries: tuple[E, ...] = ()
    """All entries in order. Set only in the result of `Federation.run_rounds`."""
