"""Settings for training networks. None selects the model's default."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from skerry.config.settings import Names, Settings

_Fraction = Annotated[float, Field(gt=0, le=1)]


def _parse_column_bounds(text: str) -> tuple[str, tuple[float, float]]:
    name, _, limits = text.rpartition("=")
    try:
        low, high = map(float, limits.split(":"))
    except ValueError:
        low = high = 0.0
    if not name or not 0 < high - low < float("inf"):
        raise ValueError("write COLUMN=LOW:HIGH with LOW below HIGH, such as temp=-20:45")
    return name, (low, high)


def _format_bounds(bounds: Any) -> Any:
    if isinstance(bounds, dict) and all(isinstance(v, list | tuple) for v in bounds.values()):
        return [f"{name}={':'.join(map(str, limits))}" for name, limits in bounds.items()]
    return bounds


def _validate_bounds(bounds: tuple[str, ...]) -> tuple[str, ...]:
    for text in bounds:
        _parse_column_bounds(text)
    return bounds


class TrainingSettings(Settings):
    method: str = "fedavg"
    """The federated learning algorithm. Combine methods for networks with +, as in fedprox+fedadam.
    """

    seed: int = 0
    """The random seed."""

    rounds: PositiveInt | None = None
    """The maximum number of training rounds."""

    local_epochs: PositiveInt | None = None
    """Local epochs per owner per round."""

    local_steps: PositiveInt | None = None
    """Local gradient steps per owner per round. With local_epochs, whichever is fewer."""

    batch_size: PositiveInt | None = None
    """Examples per minibatch."""

    optimizer: Literal["sgd", "adam"] = "adam"
    """The owners' local optimizer. Adam's state is reset each round."""

    lr: PositiveFloat | None = None
    """The owners' learning rate."""

    schedule: Literal["constant", "linear", "cosine"] | None = None
    """The learning rate schedule over the rounds."""

    warmup: NonNegativeInt = 0
    """Rounds of learning rate warmup."""

    weight_decay: NonNegativeFloat | None = None
    """Weight decay: each step shrinks the weights by this times the learning rate."""

    shuffle: bool = True
    """Shuffle an owner's examples in each epoch."""

    averaging: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The decay of the exponential moving average (EMA) of the rounds' weights, used as the result.
    """

    patience: PositiveInt | None = None
    """Early stopping: stop after this many rounds without a better validation loss."""

    tolerance: NonNegativeFloat = 0
    """Stop when a round's update norm is below this fraction of the weights' norm."""

    finetune: NonNegativeInt | None = None
    """The maximum rounds of local fine-tuning for each owner's personalised model."""

    pull: PositiveFloat | None = None
    """The proximal regularisation strength of fedprox (0.01), ditto (0.1) and pfedme (15)."""

    energy: _Fraction | None = None
    """The initial fraction of each matrix's energy (squared norm) kept by fedkd's SVD compression
    (0.95). It then rises.
    """

    server_lr: PositiveFloat | None = None
    """The server learning rate. By default 1, or 0.01 for fedadam, fedyogi and fedadagrad."""

    bad_owners: PositiveInt | None = None
    """The number of Byzantine owners that trimmed-mean, median and krum tolerate. By default a
    fifth of all.
    """

    participation: _Fraction = 1
    """The fraction of owners sampled in each round. At least three are."""

    sampling: Literal["uniform", "loss"] = "uniform"
    """The owner (client) sampling strategy. With loss, owners with a higher loss are favoured."""

    private: Names | None = None
    """Personalised parameters, which stay with each owner: name patterns (head.*) or layer classes.
    """

    frozen: Names | None = None
    """Parameters that are not trained, named as for private. A leading ! makes an exception."""

    start_from: Path | None = None
    """Warm start from the network of this finished run, such as one on public data."""

    bits: Annotated[Literal[16, 32], BeforeValidator(int)] = 32
    """The floating-point precision of transmitted weights and updates."""

    device: str = "auto"
    """Where networks train: cpu, cuda, cuda:1, mps. By default a CUDA GPU if there is one."""

    mixed_precision: bool = False
    """Compute in bfloat16 where that is safe. Weights stay in float32."""

    privacy: Literal["owner", "example"] | None = None
    """The unit of differential privacy: all of one owner's data, or one example (DP-SGD)."""

    epsilon: Annotated[float, Field(ge=0.05, le=100)] | None = None
    """The privacy budget of the whole job. Smaller is more private."""

    delta: Annotated[float, Field(ge=1e-10, le=0.1)] = 1e-6
    """The differential privacy delta: the probability that epsilon may be exceeded."""

    clip: PositiveFloat = 1
    """With privacy, the clipping norm of an owner's update or of an example's gradient."""

    sample_rate: _Fraction = 0.02
    """With example-level privacy, the probability that an example is sampled into a batch."""

    bounds: Annotated[Names, BeforeValidator(_format_bounds), AfterValidator(_validate_bounds)] = ()
    """With privacy, each column's range, as COLUMN=LOW:HIGH. Used instead of its statistics."""

    @property
    def column_bounds(self) -> dict[str, tuple[float, float]]:
        return dict(map(_parse_column_bounds, self.bounds))

    def apply_defaults(self, defaults: Mapping[str, object]) -> Self:
        """Return a copy in which the settings that are None take the model's `defaults`."""
        defaults = dict(defaults)
        if self.local_epochs or self.local_steps or self.privacy == "example":
            defaults |= {"local_epochs": None, "local_steps": None}
        if self.optimizer == "sgd":  # A model's default lr is tuned for Adam.
            defaults["lr"] = 0.01
        return self.replace(**{k: v for k, v in defaults.items() if getattr(self, k) is None})

    @model_validator(mode="after")
    def _validate_privacy(self) -> Self:
        if self.privacy and not (self.epsilon and self.rounds):
            raise ValueError("privacy needs epsilon and rounds, which together set the noise")
        if self.epsilon and not self.privacy:
            raise ValueError("epsilon needs privacy, set to owner or example")
        return self
