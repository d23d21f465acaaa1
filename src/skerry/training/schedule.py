"""Learning rate schedules."""

import math

from skerry.config.training import TrainingSettings


def compute_learning_rate(settings: TrainingSettings, completed_rounds: int) -> float:
    assert settings.lr and settings.rounds
    if completed_rounds < settings.warmup:
        return settings.lr * (completed_rounds + 1) / (settings.warmup + 1)
    progress = (completed_rounds - settings.warmup) / (settings.rounds - settings.warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.lr * factors.get(settings.schedule or "", 1)
