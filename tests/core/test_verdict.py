from collections import Counter

import numpy as np

from skerry.evaluation.verdict import (
    BETTER,
    INCONCLUSIVE,
    UNCOMPARED,
    UNTESTED,
    WORSE,
    Verdict,
    combine_verdicts,
    compute_verdict,
)


def make_squared_errors(rng, blocks):
    """Return squared errors that are correlated within `blocks`, as in overlapping forecasts."""
    return (rng.gamma(4, size=blocks.max() + 1)[blocks]) * rng.uniform(0.9, 1.1, len(blocks))


def test_equal_models_are_inconclusive_in_about_95_percent_of_trials():
    rng, blocks = np.random.default_rng(0), np.arange(600) // 50
    counts = Counter(
        compute_verdict(
            blocks, make_squared_errors(rng, blocks), make_squared_errors(rng, blocks), 0
        ).verdict
        for _ in range(400)
    )
    assert 0.92 <= counts[INCONCLUSIVE] / 400 <= 0.985


def test_a_large_difference_is_significant():
    rng, blocks = np.random.default_rng(0), np.arange(5000) // 50
    small, large = make_squared_errors(rng, blocks), 4 * make_squared_errors(rng, blocks)
    result = compute_verdict(blocks, small, large, 0)
    assert result.verdict == BETTER
    assert result.low < 0.5 < result.high
    assert compute_verdict(blocks, large, small, 0).verdict == WORSE


def test_too_few_blocks_are_inconclusive():
    blocks = np.arange(1000) // 400
    assert compute_verdict(blocks, np.ones(1000), np.full(1000, 9.0), 0).verdict == INCONCLUSIVE
    assert compute_verdict(blocks[:0], np.ones(0), np.ones(0), 0).verdict == UNTESTED


def test_ten_equal_owners_together_are_inconclusive_in_about_95_percent_of_trials():
    rng, blocks = np.random.default_rng(0), np.arange(20)

    def run_trial():
        pairs = [[make_squared_errors(rng, blocks) for _ in range(2)] for _ in range(10)]
        return {compute_verdict(blocks, *pair, 0, 10).verdict for pair in pairs}

    assert sum(run_trial() == {INCONCLUSIVE} for _ in range(40)) >= 36


def test_a_consistent_gain_below_one_percent_is_inconclusive():
    blocks = np.arange(100)
    errors = make_squared_errors(np.random.default_rng(0), blocks)
    result = compute_verdict(blocks, 0.99 * errors, errors, 0)
    assert result.low > 0 and result.verdict == INCONCLUSIVE
    assert compute_verdict(blocks, 0.97 * errors, errors, 0).verdict == BETTER


def test_errors_in_a_single_block_give_no_interval():
    blocks = np.arange(30)
    assert compute_verdict(blocks, np.full(30, 0.01), 1.0 * (blocks == 3), 0).is_test_too_short


def test_better_requires_beating_naive_too():
    better, unclear, worse = (Verdict(verdict=name) for name in (BETTER, INCONCLUSIVE, WORSE))
    assert combine_verdicts(better, better).verdict == BETTER
    assert combine_verdicts(better, unclear).verdict == INCONCLUSIVE
    assert combine_verdicts(worse, better).verdict == WORSE
    assert combine_verdicts(None, better).verdict == UNCOMPARED
