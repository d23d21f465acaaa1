"""The report's sections on all metrics, and on the coverage of the prediction intervals."""

from dataclasses import dataclass

from skerry.errors import format_list
from skerry.report.templating import format_count, format_percent
from skerry.report.view import ReportView

MIN_COVERAGE, MAX_COVERAGE = 0.75, 0.85
"""The range in which the 80% interval's coverage counts as calibrated."""
_SEPARATE_METRIC_PREFIXES = (
    "coverage_",
    "expected_coverage_",
    "brier_above_",
    "climatology_brier_above_",
)


@dataclass(frozen=True)
class _CoverageSummary:
    target: str
    coverage_by_level: dict[int, float | None]
    miscalibration: str | None
    owner_warnings: list[str]


def build_context(view: ReportView) -> dict[str, object]:
    summaries = [
        summary for target in view.targets if (summary := _summarize_coverage(view, target))
    ]
    return {
        "intervals": summaries,
        "metrics": [
            name for name in view.metrics if not name.startswith(_SEPARATE_METRIC_PREFIXES)
        ],
        "cautions": [
            f"The 80% prediction interval for {summary.target} is {summary.miscalibration}: it "
            f"held {format_percent(summary.coverage_by_level[80])} of the test values, outside 75 "
            "to 85%."
            for summary in summaries
            if summary.miscalibration
        ],
    }


def _get_coverage(view: ReportView, owner: str, target: str, level: int = 80) -> float | None:
    return view.get_scores(owner, target, f"coverage_{level}").get("federated")


def _describe_miscalibration(view: ReportView, owner: str, target: str) -> str | None:
    if (coverage := _get_coverage(view, owner, target)) is None:
        return None
    # An interval that ends on a point mass, as at no rain, has to hold more than 80%.
    expected = view.get_scores(owner, target, "expected_coverage_80").get("federated", 0.8)
    if coverage < MIN_COVERAGE:
        return "too narrow"
    return "too wide" if coverage > MAX_COVERAGE + max(expected - 0.8, 0) else None


def _summarize_coverage(view: ReportView, target: str) -> _CoverageSummary | None:
    by_level = {level: _get_coverage(view, view.subject, target, level) for level in (80, 95)}
    if by_level[80] is None:
        return None
    by_owner = {
        owner: _get_coverage(view, owner, target)
        for owner in view.owner_results
        if owner != view.subject
    }
    miscalibrated: dict[str, list[str]] = {"too narrow": [], "too wide": []}
    for owner, coverage in sorted(by_owner.items(), key=lambda item: -abs((item[1] or 0) - 0.8)):
        if label := _describe_miscalibration(view, owner, target):
            miscalibrated[label].append(f"{owner} ({format_percent(coverage)})")
    owner_warnings = [
        f"{label.capitalize()} for {format_count(len(owners), 'owner')}: {format_list(owners, 8)}."
        for label, owners in miscalibrated.items()
        if owners
    ]
    return _CoverageSummary(
        target, by_level, _describe_miscalibration(view, view.subject, target), owner_warnings
    )
