"""The learned state of a network. This module must not import PyTorch."""

from typing import Literal

from skerry.models.base import FittedModel
from skerry.storage.serialization import Arrays


class FittedNetwork(FittedModel, id="networks.fitted_network"):
    weights: Arrays
    """The trained parameters by name. A shared model lacks the private ones."""
    buffers: Arrays
    best_round: int
    """The number of rounds after which these values were taken."""
    learning_rate: float
    """The rate in `best_round`."""
    inherited_tensors: Arrays | None = None
    """With `start_from`, that run's tensors which are not among `weights` and `buffers`."""
    weight_source: Literal["shared", "private", "personal"] = "shared"
    """What a personal model was fine-tuned from; see `training.personalization.WeightSource`."""

    def get_tensors(self) -> dict[str, Arrays]:
        """Return `weights` and `buffers`, as `Learner.flatten_state` takes them."""
        return {"weights": self.weights, "buffers": self.buffers}
