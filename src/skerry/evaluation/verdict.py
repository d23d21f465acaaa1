"""Whether joining beat training alone, from a block bootstrap."""

from collections.abc import Sequence
from copy import replace

import numpy as np
from scipy.special import stdtrit

from skerry.federation import create_rng
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays

BETTER, WORSE, INCONCLUSIVE = "better", "worse", "no clear difference"
UNCOMPARED, UNTESTED = "not compared", "not tested"
COMPARED_VERDICTS = (BETTER, WORSE, INCONCLUSIVE)
SHORT_TEST, UNPROVEN_SKILL = "short test", "unproven skill"
"""With `COMPARED_VERDICTS`, the keys of `compute_verdict_flags`."""

MIN_BLOCK_COUNT = 5
MIN_GAIN = 0.01
"""A smaller gain or loss is inconclusive, however consistent it is."""
_SIGNIFICANCE_LEVEL = 0.05
_BOOTSTRAP_SAMPLE_COUNT = 1000
_MAX_BLOCK_COUNT = 2000
_MAX_LOG_MARGIN = np.log(10)
"""An RMSE ratio that is uncertain by over a factor of 10 rests on too few blocks."""


class Verdict(Record, id="evaluation.verdict"):
    verdict: str
    gain: float | None = None
    """The fraction of the baseline's RMSE or MAE that the model removed."""
    low: float | None = None
    """With `high`, the confidence interval of `gain`. None if the test is too short for one."""
    high: float | None = None

    @property
    def is_test_too_short(self) -> bool:
        return self.gain is not None and self.low is None


def compute_verdict(
    blocks: np.ndarray,
    errors: np.ndarray,
    baseline_errors: np.ndarray,
    seed: int,
    comparison_count: int = 1,
    is_absolute: bool = False,
) -> Verdict:
    """Return the verdict, with the relative RMSE reduction and its confidence interval.

    `errors` and `baseline_errors` hold each example's squared error. Correlated examples must have
    the same value in `blocks`, since the bootstrap resamples whole blocks. The intervals of
    `comparison_count` verdicts hold together with 95% confidence (Bonferroni). If `is_absolute`,
    they hold absolute errors, and the reduction is that of the MAE.
    """
    if not len(blocks):
        return Verdict(verdict=UNTESTED)
    _, block = np.unique(blocks, return_inverse=True)
    if block.max() >= _MAX_BLOCK_COUNT:
        block = block * _MAX_BLOCK_COUNT // (block.max() + 1)
    sums = np.stack([np.bincount(block, weights) for weights in (errors, baseline_errors)], 1)
    power = 1 if is_absolute else 2
    count, log_ratio = len(sums), _compute_log_ratio(sums.sum(0)) / power
    gain = _convert_to_gain(log_ratio)
    if count < MIN_BLOCK_COUNT:
        return Verdict(verdict=INCONCLUSIVE, gain=gain)
    resample_counts = create_rng(seed, "verdict").multinomial(
        count, np.full(count, 1 / count), _BOOTSTRAP_SAMPLE_COUNT
    )
    # Percentiles of few blocks make too narrow an interval; Student's t widens it.
    margin = (
        stdtrit(count - 1, 1 - _SIGNIFICANCE_LEVEL / (2 * comparison_count))
        * (_compute_log_ratio(resample_counts @ sums) / power).std()
        * (count / (count - 1)) ** 0.5
    )
    if margin > _MAX_LOG_MARGIN:
        return Verdict(verdict=INCONCLUSIVE, gain=gain)
    low, high = _convert_to_gain(log_ratio + margin), _convert_to_gain(log_ratio - margin)
    is_clear = abs(gain) >= MIN_GAIN and (low > 0 or high < 0)
    verdict = INCONCLUSIVE if not is_clear else BETTER if gain > 0 else WORSE
    return Verdict(verdict=verdict, gain=gain, low=low, high=high)


def combine_verdicts(against_alone: Verdict | None, against_naive: Verdict) -> Verdict:
    """Return the verdict on joining. `against_alone` is None if the owner has no local model.

    An owner can use naive without joining, so `BETTER` requires beating both baselines.
    """
    if against_alone is None:
        return Verdict(verdict=UNTESTED if against_naive.verdict == UNTESTED else UNCOMPARED)
    if against_alone.verdict == BETTER and against_naive.verdict != BETTER:
        return replace(against_alone, verdict=INCONCLUSIVE)
    return against_alone


def compute_verdict_flags(verdicts: Sequence[Verdict], naive_verdicts: Sequence[Verdict]) -> Arrays:
    """Return an owner's flags by target, whose sums over owners are the counts in a report."""
    flags = {name: [item.verdict == name for item in verdicts] for name in COMPARED_VERDICTS}
    flags[SHORT_TEST] = [item.is_test_too_short for item in naive_verdicts]
    flags[UNPROVEN_SKILL] = [
        item.low is not None and item.verdict != BETTER for item in naive_verdicts
    ]
    return {name: np.array(values, bool) for name, values in flags.items()}


def _compute_log_ratio(sums: np.ndarray) -> np.ndarray:
    epsilon = 1e-12 * sums.sum(-1) + 1e-300
    return np.log((sums[..., 0] + epsilon) / (sums[..., 1] + epsilon))


def _convert_to_gain(log_ratio: np.ndarray) -> float:
    return float(1 - np.exp(log_ratio))
