"""Calendar cycles, and how many complete repetitions of each the training data covers."""

import numpy as np

from skerry.storage.serialization import Arrays

CYCLE_PERIOD_SECONDS = {"hour": 86_400, "weekday": 604_800, "season": 31_556_952}
_PHASE_COUNTS = {"hour": 1, "weekday": 7, "season": 12}
# Repetitions are counted modulo this, which bounds the size of the reply.
_MAX_TRACKED_CYCLES = 61


def compute_phase_coverage(seconds: np.ndarray, step: int) -> Arrays:
    """Return, for each cycle, a mask by repetition and phase of the steps that start at `seconds`.

    `step` is the length of a step in seconds.
    """
    coverage, midpoints = {}, seconds + step // 2
    for cycle, period in CYCLE_PERIOD_SECONDS.items():
        phase_count = min(_PHASE_COUNTS[cycle], max(period // step, 1))
        repetitions = midpoints // period % _MAX_TRACKED_CYCLES
        indices = repetitions * phase_count + midpoints % period * phase_count // period
        counts = np.bincount(indices, minlength=_MAX_TRACKED_CYCLES * phase_count)
        coverage[cycle] = counts.reshape(_MAX_TRACKED_CYCLES, phase_count) > 0
    return coverage


def count_complete_cycles(total: Arrays) -> dict[str, int]:
    """Return how many repetitions cover each cycle's rarest phase, from summed phase coverage."""
    return {cycle: int((total[cycle] > 0).sum(0).min()) for cycle in CYCLE_PERIOD_SECONDS}


def compute_season_length(step_seconds: int) -> int:
    """Return the number of steps in the shortest cycle that steps of this length can show."""
    step_counts = (round(period / step_seconds) for period in CYCLE_PERIOD_SECONDS.values())
    return next((count for count in step_counts if count >= 2), 1)
