"""The sentences that count a run's verdicts, for the report and the terminal."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from skerry.evaluation.verdict import (
    BETTER,
    COMPARED_VERDICTS,
    INCONCLUSIVE,
    UNCOMPARED,
    UNTESTED,
    WORSE,
)
from skerry.report.templating import format_count
from skerry.report.view import ReportView

_SINGLE_VERDICT_HEADLINES = {
    BETTER: "Joining helped {}",
    WORSE: "Joining was worse for {}",
    INCONCLUSIVE: "Joining made no clear difference to {}",
}


def count_verdicts(view: ReportView, targets: Sequence[str]) -> Counter[str]:
    """Count the verdicts on `targets`: those in `owner_results` or, on a hub, the sums."""
    if view.owner_results:
        verdicts = view.findings.verdicts.filter(pl.col("target").is_in(targets))
        return Counter(verdicts["verdict"].to_list())
    return Counter(
        {
            verdict: sum(view.get_summed_count(verdict, target) for target in targets)
            for verdict in COMPARED_VERDICTS
        }
    )


def format_headline(view: ReportView, targets: Sequence[str]) -> str:
    if len(view.owners) == 1:
        return "There is one owner, so nobody to join"
    counts = count_verdicts(view, targets)
    if not (total := sum(counts[verdict] for verdict in COMPARED_VERDICTS)):
        return _format_uncompared_headline(view, counts)
    is_node = view.location == "node"
    if is_node and len(targets) == 1:
        return _SINGLE_VERDICT_HEADLINES[counts.most_common(1)[0][0]].format(view.subject)
    noun = "target" if is_node else "owner" if len(targets) == 1 else "case"
    if counts[INCONCLUSIVE] == total:
        return f"Joining made no clear difference for {format_count(total, noun)}"
    prefix = f"Joining, at {view.subject}" if is_node else "Joining"
    return (
        f"{prefix}: better for {format_count(counts[BETTER], noun)}, worse for {counts[WORSE]:,}, "
        f"no clear difference for {counts[INCONCLUSIVE]:,}"
    )


def describe_other_verdicts(view: ReportView, targets: Sequence[str]) -> list[str]:
    """Return sentences on what the counts in the headline are of, and on what they leave out."""
    counts = count_verdicts(view, targets)
    if view.location == "node" or len(view.owners) == 1:
        return []
    sentences, noun = [], "owner" if len(targets) == 1 else "case"
    if len(targets) > 1 and counts.total():
        sentences.append("A case is one owner and one target.")
    for verdict, reason in {
        UNCOMPARED: "too few rows to train alone",
        UNTESTED: "no test rows",
    }.items():
        if count := counts[verdict]:
            sentences.append(f"{verdict.capitalize()}: {format_count(count, noun)} with {reason}.")
    return sentences


def _format_uncompared_headline(view: ReportView, counts: Counter[str]) -> str:
    if not view.owner_results:
        return f"The {'scores' if view.job.privacy else 'verdicts'} stay with the owners"
    if not counts[UNCOMPARED]:
        return "There were no rows to test on"
    subject = view.subject if view.location == "node" else "Each tested owner"
    return f"{subject} had too few rows to train alone, so joining is not compared"
