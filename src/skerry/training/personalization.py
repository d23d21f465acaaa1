"""Selecting and fine-tuning an owner's personal weights."""

from typing import Literal

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.datasets.example_refs import ExamplesRef
from skerry.federation import OwnerContext
from skerry.storage.serialization import Arrays
from skerry.training import steps
from skerry.training.engine import TrainingEngine
from skerry.training.owner_memory import append_private_values, build_memory_key

WeightSource = Literal["shared", "private", "personal"]
"""Only shared vectors, those plus an owner's private parts, or a method's personal weights."""


def build_finetuning_settings(settings: TrainingSettings, rounds: int) -> TrainingSettings:
    """Return settings for local fine-tuning: a lower constant rate, no noise, no compression."""
    assert settings.lr
    return settings.replace(
        method="fedavg",
        server_lr=None,
        privacy=None,
        epsilon=None,
        bits=32,
        lr=settings.lr / 4,
        schedule="constant",
        warmup=0,
        rounds=rounds,
        patience=3,
    )


def collect_personal_candidates(
    owner: OwnerContext, engine: TrainingEngine, shared: Arrays
) -> dict[WeightSource, Arrays]:
    """Return `shared` with the owner's private parts, followed by any personal weights."""
    vectors = {
        name: append_private_values(owner, engine, name, values) for name, values in shared.items()
    }
    has_private_parts = any(len(vectors[name]) > len(shared[name]) for name in shared)
    candidates: dict[WeightSource, Arrays] = {"private" if has_private_parts else "shared": vectors}
    if (personal := owner.memory.get(build_memory_key(engine, "personal"))) is not None:
        candidates["personal"] = {**vectors, "weights": np.asarray(personal)}
    return candidates


def select_personal_candidate(
    owner: OwnerContext,
    engine: TrainingEngine,
    shared: Arrays,
    validation_examples: ExamplesRef,
    preferred_source: WeightSource | None,
) -> tuple[Arrays, WeightSource]:
    """Return the candidate from `preferred_source` if there is one, else that of least loss."""
    candidates = collect_personal_candidates(owner, engine, shared)

    def compute_candidate_loss(source: WeightSource) -> float:
        return steps.compute_mean_loss(owner, engine, validation_examples, candidates[source])

    source = next(iter(candidates))
    if preferred_source is not None and preferred_source in candidates:
        source = preferred_source
    elif len(candidates) > 1:
        source = min(candidates, key=compute_candidate_loss)
    return candidates[source], source
