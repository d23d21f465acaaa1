"""Code that runs with a custom model, in the sandbox or in the user's process.

Hubs and nodes trust nothing in this package, and it does not depend on the rest of Skerry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from skerry.errors import SkerryError
from skerry.storage.serialization import Arrays, JsonObject


@dataclass(frozen=True)
class FederatedOptions:
    get_state: Callable[[Any], Arrays] | None = None
    set_state: Callable[[Any, Arrays], Any] | None = None
    train: Callable[[Any, Any, Any, JsonObject], Any] | None = None
    predict: Callable[[Any, Any], Any] | None = None
    evaluate: Callable[[Any, Any, Any], float] | None = None
    aggregate: Callable[[list[Arrays], list[int]], Arrays] | None = None
    stop: Callable[[list[JsonObject]], bool] | None = None
    configure: Callable[[list[JsonObject]], JsonObject] | None = None
    method: Literal["parallel", "round-robin", "ensemble"] | None = None
    scaled: bool | None = None
    revision: str | int = ""
    requirements: str | None = None


def federated(model: Any = None, /, **options: Any) -> Any:
    """Register a model class or instance for federated training, without otherwise changing it.

    With no options, it supports PyTorch modules, scikit-learn estimators and XGBoost. Each option
    overrides Skerry's default:

    Args:
        get_state: `(model)` returns named arrays, with the same shapes on every call.
        set_state: `(model, state)` loads those arrays into the model.
        train: `(model, x, y, settings)` trains in place, for one round at one owner.
        predict: `(model, x)` returns a row of outputs, or of probabilities, for each row.
        evaluate: `(model, x, y)` returns the mean validation loss. Lower is better.
        aggregate: `(states, rows)` aggregates the owners' states into one.
        stop: `(history)` returns whether to stop early.
        configure: `(history)` returns settings for the next round, such as `{"lr": 0.01}`.
        method: parallel, round-robin or ensemble.
        scaled: For a scikit-learn estimator, True for scaled arrays, or False for a frame and a
            target in the data's units. By default it is inferred from the estimator.
        revision: A version label, stored with the trained model.
        requirements: A requirements file beside the model's file, as a literal string.
    """
    try:
        parsed_options = FederatedOptions(**options)
    except TypeError as error:
        raise SkerryError(f"skerry.federated {str(error).partition(' ')[2]}.") from None
    if parsed_options.method not in (None, "parallel", "round-robin", "ensemble"):
        raise SkerryError(
            f"The method is parallel, round-robin or ensemble, not {parsed_options.method}."
        )

    def attach_options(model: Any) -> Any:
        model.__skerry__ = parsed_options
        return model

    return attach_options if model is None else attach_options(model)
