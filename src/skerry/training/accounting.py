"""Privacy accounting: noise calibration, and the epsilon that a job spends."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypedDict

from skerry.config.training import TrainingSettings
from skerry.errors import require_dependency

DEFAULT_LOCAL_STEPS = 10
"""Steps per round with example-level privacy, unless `local_steps` is set."""


def compute_noise_multiplier(settings: TrainingSettings) -> float:
    """Return the noise's standard deviation, in units of `clip`."""
    return _calibrate_noise(settings.epsilon, settings.delta, *get_sampling_schedule(settings))[0]


class PrivacySpent(TypedDict):
    unit: str | None
    epsilon: float
    delta: float
    rounds: int | None
    noise: float


def compute_privacy_spent(settings: TrainingSettings) -> PrivacySpent:
    """Return the whole job's privacy guarantee for one owner or one example."""
    noise, epsilon = _calibrate_noise(
        settings.epsilon, settings.delta, *get_sampling_schedule(settings)
    )
    return {
        "unit": settings.privacy,
        "epsilon": epsilon,
        "delta": settings.delta,
        "rounds": settings.rounds,
        "noise": noise,
    }


def get_sampling_schedule(settings: TrainingSettings) -> tuple[float, int]:
    """Return the probability of being in each noised sum, and the number of sums.

    The coordinator knows which owners it sampled, so sampling them gives no amplification.
    """
    assert settings.rounds
    if settings.privacy == "owner":
        return 1.0, settings.rounds
    return settings.sample_rate, settings.rounds * (settings.local_steps or DEFAULT_LOCAL_STEPS)


@cache
def _calibrate_noise(
    epsilon: float, delta: float, sample_rate: float, sum_count: int
) -> tuple[float, float]:
    """Return the least noise multiplier that stays within `epsilon`, and its actual epsilon."""
    require_dependency("opacus", "torch", "Differential privacy")
    from opacus.accountants import PRVAccountant, RDPAccountant

    def compute_epsilon(accountant: Any, noise: float, **options: Any) -> float:
        accountant.history = [(noise, sample_rate, sum_count)]
        with warnings.catch_warnings(action="ignore"):  # The optimal order may be at a bound.
            return float(accountant.get_epsilon(delta, **options))

    def bisect_noise(
        low: float, high: float, get_epsilon: Callable[[float], float]
    ) -> tuple[float, float]:
        while high > 1.015 * low:
            middle = (low * high) ** 0.5
            low, high = (middle, high) if get_epsilon(middle) > epsilon else (low, middle)
        return high, get_epsilon(high)

    # The RDP bound is fast but loose. The PRV bound is tight, and fast only near the solution.
    orders = [*range(2, 33), 48, 64, 96, 128, 192, 256, 512]
    rdp_noise, _ = bisect_noise(0.1, 1e7, partial(compute_epsilon, RDPAccountant(), alphas=orders))
    return bisect_noise(
        0.67 * rdp_noise,
        1.05 * rdp_noise,
        partial(compute_epsilon, PRVAccountant(), eps_error=epsilon / 200),
    )
