"""The validation loss by round of the run in training, for its status page."""

from skerry.federation import ProgressEvent


class LossCurves:
    def __init__(self) -> None:
        self.by_method: dict[str, dict[int, float]] = {}
        """Losses by method key, then by the number of completed rounds."""

    def record_event(self, event: ProgressEvent) -> None:
        """Record the loss in `event`, if it comes from a method in the phase "federated"."""
        if event.phase != "federated" or event.method is None:
            return
        if not event.completed_rounds:
            # A method restarts for each fold and target, and only its latest curve is shown.
            self.by_method.pop(event.method, None)
        elif event.validation_loss is not None:
            curve = self.by_method.setdefault(event.method, {})
            curve[event.completed_rounds] = event.validation_loss
