"""A backtest's scores by period: each window, and then each season."""

from collections.abc import Callable

import numpy as np

from skerry.federation import Federation, step
from skerry.pipeline.owner_models import Owner
from skerry.report.results import OwnerResult
from skerry.storage.serialization import Arrays
from skerry.tasks.base import TestSet


def compute_period_scores(
    test_set: TestSet, predictions: Arrays, compute_scores: Callable[[TestSet, Arrays], Arrays]
) -> Arrays:
    """Return each metric by setting, target and period, over all leads."""
    by_period = [
        compute_scores(subset, {name: values[rows] for name, values in predictions.items()})
        for rows, subset in test_set.iterate_periods()
    ]
    return {
        metric: np.stack([scores[metric][..., 0] for scores in by_period], -1)
        for metric in (by_period[0] if by_period else ())
    }


def aggregate_period_scores(
    federation: Federation, published: Arrays, is_compared_only: bool, threshold: int
) -> Arrays:
    """Return the means over the same owners as the overall scores, whose mask is `published`.

    A period in which fewer than `threshold` of those owners have a score is NaN.
    """
    counts = federation.sum(count_period_scores, {"is_compared_only": is_compared_only})
    masks = {
        metric: (count >= threshold) & published[metric][..., :1]
        for metric, count in counts.items()
    }
    args = {"published": masks, "is_compared_only": is_compared_only}
    totals = federation.sum(sum_period_scores, args)
    return {
        metric: np.where(mask, totals[f"total {metric}"], np.nan)
        / totals[f"owners {metric}"].clip(1)
        for metric, mask in masks.items()
    }


@step(id="pipeline.count_period_scores", discloses="which scores it has")
def count_period_scores(owner: Owner, is_compared_only: bool) -> Arrays:
    result: OwnerResult = owner.memory["result"]
    is_included = result.is_trained_alone or not is_compared_only
    return {
        metric: ~np.isnan(values) & is_included for metric, values in result.period_scores.items()
    }


@step(id="pipeline.sum_period_scores", discloses="scores")
def sum_period_scores(owner: Owner, published: Arrays, is_compared_only: bool) -> Arrays:
    """Send the `published` scores, with the overall score for a period that the owner lacks.

    Sums over different sets of owners could be subtracted to reveal one owner's score.
    """
    result: OwnerResult = owner.memory["result"]
    is_included, reply = result.is_trained_alone or not is_compared_only, {}
    for metric, values in result.period_scores.items():
        filled = np.where(np.isnan(values), result.scores[metric][..., :1], values)
        is_sent = published[metric] & ~np.isnan(filled) & is_included
        reply |= {f"total {metric}": np.where(is_sent, filled, 0), f"owners {metric}": is_sent}
    return reply
