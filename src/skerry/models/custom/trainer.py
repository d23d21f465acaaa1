"""The coordinator's side of training a custom model."""

import json
import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.datasets.example_refs import ExamplesRef
from skerry.errors import SkerryError
from skerry.federation import Federation, RoundState, create_rng
from skerry.guest.exchange import get_array_layout, is_serialized_model
from skerry.models.custom import steps
from skerry.models.custom.records import CustomModel, ModelSignature, TrainingRequest
from skerry.models.custom.runner import ModelRunner
from skerry.sandbox import UserCodeError
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays, JsonObject, JsonValue
from skerry.training.schedule import compute_learning_rate

_FORWARDED_SETTINGS = {
    "method",
    "local_epochs",
    "local_steps",
    "batch_size",
    "optimizer",
    "shuffle",
    "weight_decay",
}
_MAX_SETTINGS_BYTES = 4096
"""The limit on the JSON that the `configure` hook returns."""


class RoundSummary(Record, id="custom.round_summary"):
    settings: JsonObject
    loss: float | None
    """None without validation rows."""


class CustomTrainingState(RoundState, id="custom.training_state"):
    weights: Arrays
    total_row_count: int
    has_validation: bool
    history: tuple[RoundSummary, ...] = ()
    best_weights: Arrays
    """Those with the least validation loss, or the latest without validation rows."""
    best_round: int = 0

    def get_validation_loss(self) -> float | None:
        return self.history[-1].loss if self.history else None


@dataclass(frozen=True)
class CustomModelTrainer:
    """The `Method` that trains a custom model."""

    settings: TrainingSettings
    """With defaults applied."""
    runner: ModelRunner
    signature: ModelSignature
    examples: ExamplesRef
    is_refit: bool
    warm_start: CustomModel | None
    """The model whose weights and training settings to continue from."""

    @property
    def rounds(self) -> int:
        return self.settings.rounds or 1

    def initialize_state(self, federation: Federation) -> CustomTrainingState:
        if self.warm_start:
            weights = self.warm_start.weights
        else:
            _, weights = self.runner.call_model("start", self.signature.build_header(), {}, None)
        if not weights:
            raise UserCodeError("has no weights to train")
        row_count, has_validation = 1, False
        if not self.settings.privacy:
            counts = federation.sum(steps.count_examples, {"examples": self.examples})
            row_count = max(1, int(counts["training_count"]))
            has_validation = not self.is_refit and bool(counts["validation_count"])
        return CustomTrainingState(
            weights=weights,
            total_row_count=row_count,
            has_validation=has_validation,
            best_weights={},
        )

    def run_round(self, federation: Federation, state: CustomTrainingState) -> CustomTrainingState:
        round_number = len(state.history) + 1
        request = TrainingRequest(
            signature=self.signature,
            examples=self.examples,
            round_number=round_number,
            settings=self._build_round_settings(state.history),
            weights=state.weights,
            total_row_count=state.total_row_count,
            owner_count=len(federation.owners),
        )
        weights = self._update_weights(federation, request)
        loss = self._compute_validation_loss(federation, weights) if state.has_validation else None
        best_loss = state.history[state.best_round - 1].loss if state.history else None
        if loss is None or best_loss is None or loss < best_loss:
            state = replace(state, best_weights=weights, best_round=round_number)
        history = (*state.history, RoundSummary(settings=request.settings, loss=loss))
        done = round_number - state.best_round >= (self.settings.patience or math.inf)
        if "stop" in self.runner.capabilities.hooks and not self.is_refit:
            done |= self._call_hook("stop", history) is True
        return replace(state, weights=weights, history=history, done=done)

    def _compute_validation_loss(self, federation: Federation, weights: Arrays) -> float:
        examples = self.examples.with_split("valid")
        args = {"examples": examples, "signature": self.signature, "weights": weights}
        totals = federation.sum(steps.compute_validation_loss, args)
        return float(totals["loss"] / max(totals["row_count"], 1))

    def _call_hook(self, name: str, history: Sequence[RoundSummary]) -> JsonValue:
        rounds: list[JsonObject] = [
            {"round": number, "settings": summary.settings, "loss": summary.loss}
            for number, summary in enumerate(history, 1)
        ]
        return self.runner.call_model(name, {"history": rounds}, {}, {})[0]

    def _build_round_settings(self, history: Sequence[RoundSummary]) -> JsonObject:
        values = self.settings.model_dump(include=_FORWARDED_SETTINGS)
        values["lr"] = compute_learning_rate(self.settings, len(history))
        if "configure" in self.runner.capabilities.hooks and not self.is_refit:
            overrides = self._call_hook("configure", history)
            if not isinstance(overrides, dict) or len(json.dumps(overrides)) > _MAX_SETTINGS_BYTES:
                raise UserCodeError(
                    f"gave settings that are not a dict of at most {_MAX_SETTINGS_BYTES} bytes"
                )
            values |= overrides
        if self.warm_start:
            values |= self.warm_start.settings
        return values | {"round": len(history) + 1}

    def _update_weights(self, federation: Federation, request: TrainingRequest) -> Arrays:
        if self.settings.privacy:
            total = federation.sum(steps.compute_private_weight_update, {"request": request})
            return _apply_update(request.weights, total)
        if len(federation.owners) == 1 or self.settings.method == "round-robin":
            return self._train_round_robin(federation, request)
        if is_serialized_model(get_array_layout(request.weights)):
            raise SkerryError("This model cannot be averaged. Use --method ensemble.")
        if self.settings.method == "custom":
            return self._run_custom_aggregation(federation, request)
        total = federation.sum(steps.compute_weight_update, {"request": request})
        return _apply_update(request.weights, total)

    def _train_round_robin(self, federation: Federation, request: TrainingRequest) -> Arrays:
        rng = create_rng(self.settings.seed, "turns", request.round_number)
        for index in rng.permutation(len(federation.owners)):
            owner = federation.owners[index]
            reply = federation.gather(steps.train_local_model, {"request": request}, [owner])[owner]
            weights = _extract_validated_weights(owner, reply, request.weights)
            request = replace(request, weights=weights)
        return request.weights

    def _run_custom_aggregation(self, federation: Federation, request: TrainingRequest) -> Arrays:
        replies = federation.gather(steps.train_local_model, {"request": request})
        weights_by_owner = {
            owner: _extract_validated_weights(owner, reply, request.weights)
            for owner, reply in replies.items()
        }
        counts = {owner: int(r["row_count"]) for owner, r in replies.items() if r["row_count"] > 0}
        stacked_weights = {
            name: np.stack([weights_by_owner[owner][name] for owner in counts])
            for name in request.weights
        }
        header = {**self.signature.build_header(), "counts": list(counts.values())}
        layout = get_array_layout(request.weights)
        _, aggregated = self.runner.call_model("aggregate", header, stacked_weights, layout)
        if not all(np.isfinite(values).all() for values in aggregated.values()):
            raise UserCodeError("aggregated the weights into numbers that are not finite")
        return aggregated


def _apply_update(weights: Arrays, total: Arrays) -> Arrays:
    """Return `weights` plus the summed update in `total`, rounding non-float arrays."""
    row_fraction, updated = float(total.get("row_fraction", 1)) or 1, dict(weights)
    for name, update in _extract_weights(total).items():
        values = weights[name] + update / row_fraction
        updated[name] = np.array(values if weights[name].dtype.kind == "f" else np.rint(values))
    return {name: values.astype(weights[name].dtype) for name, values in updated.items()}


def _extract_weights(reply: Arrays) -> Arrays:
    return {
        name.removeprefix(steps.WEIGHT_PREFIX): values
        for name, values in reply.items()
        if name.startswith(steps.WEIGHT_PREFIX)
    }


def _extract_validated_weights(owner: str, reply: Arrays, initial_weights: Arrays) -> Arrays:
    weights = _extract_weights(reply)
    actual, expected = get_array_layout(weights), get_array_layout(initial_weights)
    is_serialized = is_serialized_model(actual) and is_serialized_model(expected)
    if "row_count" not in reply or not (actual == expected or is_serialized):
        raise SkerryError(f"The model from {owner} has other names, shapes or types than declared.")
    return weights
