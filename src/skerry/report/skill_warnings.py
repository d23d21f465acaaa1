"""Warnings that a model has no proven skill over naive, for the report and the terminal."""

from skerry.errors import format_list
from skerry.evaluation.verdict import BETTER, MIN_BLOCK_COUNT, SHORT_TEST, UNPROVEN_SKILL, Verdict
from skerry.report import sites
from skerry.report.findings import ALL_OWNERS
from skerry.report.templating import format_count
from skerry.report.view import ReportView
from skerry.tasks.tables.records import TabularReportData
from skerry.tasks.tables.scoring import count_events

_NO_SKILL, _NO_EVENTS, _UNCLEAR_SKILL = (
    "does not beat naive",
    "finds no event",
    "does not clearly beat naive",
)
_MAX_NAME_COUNT = 6


def get_naive_label(view: ReportView) -> str:
    return "persistence" if view.is_gridded else "the naive guess"


def get_naive_warning(view: ReportView, owner: str, target: str) -> str | None:
    """Return a short label if the owner's federated model has no proven skill over naive."""
    if _is_naive_better(view, owner, target):
        return _NO_SKILL
    if _count_undetected_events(view, owner):
        return _NO_EVENTS
    verdict = _get_naive_verdict(view, owner, target)
    is_unclear = verdict and verdict.low is not None and verdict.verdict != BETTER
    return _UNCLEAR_SKILL if is_unclear else None


def list_warnings(view: ReportView, target: str) -> list[str]:
    naive_clause = get_naive_label(view) + f" for {target}" * (len(view.targets) > 1)
    labels = {owner: get_naive_warning(view, owner, target) for owner in view.owner_results}
    warnings, scopes = [], []
    if view.subject == ALL_OWNERS and _is_naive_better(view, ALL_OWNERS, target):
        scopes.append("on average")
    if owners := [owner for owner, label in labels.items() if label == _NO_SKILL]:
        scopes.append(f"at {format_list(owners, _MAX_NAME_COUNT)}")
    if scopes:
        metric_clause = ", judged by both AUC and Brier score" * (view.loss_metric == "brier")
        warnings.append(
            f"The federated model does not beat {naive_clause} {', nor '.join(scopes)}"
            f"{metric_clause}."
        )
    owners = [owner for owner, label in labels.items() if label == _UNCLEAR_SKILL]
    if scope := _format_scope(view, target, owners, UNPROVEN_SKILL):
        warnings.append(f"The federated model does not clearly beat {naive_clause} at {scope}.")
    return [
        *warnings,
        *_describe_undetected_events(view),
        *_describe_short_tests(view, target),
        *sites.describe_worse_sites(view, target, naive_clause),
    ]


def _describe_undetected_events(view: ReportView) -> list[str]:
    counts = {owner: _count_undetected_events(view, owner) for owner in view.owner_results}
    if not (owners := [owner for owner, count in counts.items() if count]):
        return []
    return [
        f"The federated model finds none of the {format_count(sum(counts.values()), 'event')} "
        f"(test rows outside the most frequent class) at {format_list(owners, _MAX_NAME_COUNT)}."
    ]


def _describe_short_tests(view: ReportView, target: str) -> list[str]:
    owners = [
        owner
        for owner in view.owner_results
        if (verdict := _get_naive_verdict(view, owner, target)) and verdict.is_test_too_short
    ]
    if not (scope := _format_scope(view, target, owners, SHORT_TEST)):
        return []
    subject = "The test" + f" of {target}" * (len(view.targets) > 1)
    unit = "periods" if view.job.task in ("forecast", "impute", "grid") else "periods or sites"
    content = " with an event" * (view.loss_metric == "brier")
    return [
        f"{subject} is too short to tell whether any model is better at {scope}: that takes at "
        f"least {MIN_BLOCK_COUNT} independent {unit}{content}."
    ]


def _format_scope(view: ReportView, target: str, owners: list[str], count_name: str) -> str:
    """Return the names of `owners` or, on a hub, the summed count; empty if there are none."""
    if view.owner_results:
        return format_list(owners, _MAX_NAME_COUNT)
    count = view.get_summed_count(count_name, target)
    return format_count(count, "owner") if count else ""


def _get_naive_verdict(view: ReportView, owner: str, target: str) -> Verdict | None:
    verdicts = view.owner_results[owner].naive_verdicts
    return verdicts[view.job.target.index(target)] if verdicts else None


def _count_undetected_events(view: ReportView, owner: str) -> int:
    """Return the owner's number of events if its classifier detects none of them, else 0."""
    data = view.owner_results[owner].report_data
    if not isinstance(data, TabularReportData) or data.confusion_matrix is None:
        return 0
    counts = count_events(data.confusion_matrix)
    return 0 if counts.detected else counts.observed


def _is_naive_better(view: ReportView, owner: str, target: str) -> bool:
    # A classifier can have a higher AUC and still be worse calibrated.
    scores, brier = view.get_scores(owner, target), view.get_scores(owner, target, "brier")
    if brier and brier["federated"] >= brier["naive"]:
        return True
    return bool(scores) and not view.is_better_score(scores["federated"], scores["naive"])
