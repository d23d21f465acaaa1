"""The vectors that an owner keeps between rounds, such as its private weights."""

from typing import Literal

import numpy as np

from skerry.federation import OwnerContext
from skerry.storage.serialization import Arrays
from skerry.storage.spill import spill_array
from skerry.training.engine import TrainingEngine
from skerry.training.requests import RoundRequest

MIN_SPILL_LENGTH = 100_000
"""Shorter vectors stay in memory, for speed."""
_VECTOR_NAMES = "weights", "buffers"


def build_memory_key(engine: TrainingEngine, name: str) -> str:
    return f"network:{engine.learner.name}:{name}"


def copy_or_spill_vector(values: np.ndarray) -> np.ndarray:
    """Return a copy of `values` for an owner's memory. Read it with `np.asarray`."""
    return spill_array(values) if len(values) >= MIN_SPILL_LENGTH else values.copy()


def clear_training_state(
    owner: OwnerContext, engine: TrainingEngine, scope: Literal["all", "control"]
) -> None:
    """Delete the owner's control variate, and with scope "all" its private and personal weights."""
    parameter_names = (*_VECTOR_NAMES, "personal", "best", "next round") if scope == "all" else ()
    for name in ("control", *parameter_names):
        owner.memory.pop(build_memory_key(engine, name), None)


def append_private_values(
    owner: OwnerContext, engine: TrainingEngine, vector_name: str, shared: np.ndarray
) -> np.ndarray:
    """Return `shared` followed by the owner's private part of "weights" or "buffers"."""
    initial = getattr(engine.learner, vector_name).initial
    if len(shared) == len(initial):
        return shared.astype(initial.dtype, copy=False)
    private = owner.memory.get(build_memory_key(engine, vector_name), initial[len(shared) :])
    return np.concatenate([shared, np.asarray(private)], dtype=initial.dtype)


def prepare_evaluation_vectors(
    owner: OwnerContext, engine: TrainingEngine, request: RoundRequest
) -> Arrays:
    """Return the owner's full `weights` and `buffers`. Cache the shared weights if requested."""
    shared = {"weights": request.decode_weights(engine.learner.weights), "buffers": request.buffers}
    if request.weight_cache == "write":
        owner.memory[build_memory_key(engine, "cached weights")] = shared["weights"]
    return {
        name: append_private_values(owner, engine, name, values) for name, values in shared.items()
    }


def load_shared_weights(
    owner: OwnerContext, engine: TrainingEngine, request: RoundRequest
) -> np.ndarray:
    """Return the shared weights to train from, which are in `request` or in the owner's cache."""
    if request.weight_cache == "read":
        return owner.memory[build_memory_key(engine, "cached weights")]
    return request.decode_weights(engine.learner.weights)


def save_best_private_state(
    owner: OwnerContext, engine: TrainingEngine, best_round: int, round_index: int
) -> None:
    """Before round `round_index` overwrites them, save the private vectors of `best_round`."""
    memory, next_round_key = owner.memory, build_memory_key(engine, "next round")
    if memory.get(next_round_key, 0) <= best_round:
        memory[build_memory_key(engine, "best")] = {
            name: memory.get(build_memory_key(engine, name)) for name in _VECTOR_NAMES
        }
    memory[next_round_key] = round_index + 1


def restore_best_private_state(
    owner: OwnerContext, engine: TrainingEngine, best_round: int
) -> None:
    """Restore the private vectors that match the shared weights of `best_round`."""
    saved_vectors = owner.memory.pop(build_memory_key(engine, "best"), {})
    if owner.memory.pop(build_memory_key(engine, "next round"), 0) > best_round:
        for name, values in saved_vectors.items():
            owner.memory.pop(build_memory_key(engine, name), None)
            if values is not None:
                owner.memory[build_memory_key(engine, name)] = values
