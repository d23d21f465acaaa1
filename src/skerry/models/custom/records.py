"""The values that training a custom model stores and sends."""

from skerry.datasets.example_refs import ExamplesRef
from skerry.models.base import FittedModel
from skerry.models.ensemble import EnsembleModel
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays, JsonObject


class CustomModel(FittedModel, id="custom.model"):
    weights: Arrays
    best_round: int
    """The round that produced `weights`, counted from 1."""
    settings: JsonObject
    """The training settings that the model's code received in `best_round`."""
    revision: str
    """The revision that the model's code declared."""
    is_unscaled: bool = False
    """Whether it was trained on `Examples.unscaled`."""


def takes_unscaled_examples(model: FittedModel) -> bool:
    """Return whether `model`, or the members of that ensemble, read `Examples.unscaled`."""
    if isinstance(model, EnsembleModel):
        return any(map(takes_unscaled_examples, model.members.values()))
    return isinstance(model, CustomModel) and model.is_unscaled


class ModelSignature(Record, id="custom.signature"):
    """What a model's code needs to construct the model."""

    input_count: int
    output_count: int
    loss: str
    seed: int
    is_unscaled: bool = False

    def build_header(self) -> JsonObject:
        """Return the fields under their names in the sandbox's exchange protocol."""
        return {
            "inputs": self.input_count,
            "outputs": self.output_count,
            "loss": self.loss,
            "seed": self.seed,
            **({"unscaled": True} if self.is_unscaled else {}),
        }


class TrainingRequest(Record, id="custom.training_request"):
    signature: ModelSignature
    examples: ExamplesRef
    round_number: int
    settings: JsonObject
    """Passed to the model's code."""
    weights: Arrays
    total_row_count: int
    owner_count: int
    """The number of owners for which privacy noise is calibrated."""
