"""The report's imputation section: error by gap length, excerpts and the timeline."""

from dataclasses import dataclass

import numpy as np

from skerry.report.series import build_timeline, format_duration, render_excerpts
from skerry.report.sites import build_site_tables
from skerry.report.view import ReportView
from skerry.tasks.impute.feature_spec import ImputationSpec
from skerry.tasks.impute.records import GAP_LENGTH_BIN_EDGES, ImputationReportData

_MIN_CELL_COUNT = 30


@dataclass(frozen=True)
class _GapLengthRow:
    label: str
    cell_count: int
    rmse_by_setting: dict[str, float]
    gain: float | None
    """The fraction of the naive RMSE that the federated model removed."""


def build_context(view: ReportView) -> dict[str, object]:
    spec, mask_fraction = ImputationSpec(view.job), view.job.hide
    frequency = spec.frequency
    masks = [f"{100 * mask_fraction:.3g}% of cells"] if mask_fraction else []
    if spec.max_outage_length:
        masks.append(f"outages of up to {format_duration(frequency, spec.max_outage_length)}")
    max_gap_text, cautions = format_duration(frequency, spec.max_gap_length), []
    max_scored_length = max(spec.max_outage_length, spec.max_random_gap_length)
    if spec.max_gap_length > max_scored_length:
        cautions.append(
            f"The model fills gaps of up to {max_gap_text}, but these scores are for shorter ones. "
            f"To score it on such gaps, add --outages {view.job.longest_gap}."
        )
    return {
        "about": f"Gaps filled, with {' and '.join(masks)} hidden",
        "naive": "Draws a straight line across each gap",
        "cautions": cautions,
        "max_gap_text": max_gap_text,
        "step_text": format_duration(frequency, 1),
        "gap_length_tables": [
            (target, rows)
            for index, target in enumerate(view.targets)
            if (rows := _compute_rmse_by_gap_length(view, index, max_scored_length))
        ],
        "excerpts": render_excerpts(view, frequency, 3 * spec.max_outage_length),
        "site_tables": build_site_tables(view),
        "timeline": build_timeline(view, frequency),
    }


def _compute_rmse_by_gap_length(
    view: ReportView, target: int, max_length: int
) -> list[_GapLengthRow]:
    """Pool all owners' cells by gap length. The bin of `max_length` also takes longer gaps."""
    report_data = view.get_compared_report_data(ImputationReportData).values()
    if not report_data:
        return []
    bins = np.arange(GAP_LENGTH_BIN_EDGES.searchsorted(max_length) + 1)
    cell_counts = np.add.reduceat(sum(data.cell_counts[target] for data in report_data), bins)
    squared_errors = {
        name: np.add.reduceat(sum(data.squared_errors[name][target] for data in report_data), bins)
        for name in view.compared_settings
    }
    rows = []
    for index in np.flatnonzero(cell_counts >= _MIN_CELL_COUNT):
        lower, upper = GAP_LENGTH_BIN_EDGES[index] // 2 + 1, GAP_LENGTH_BIN_EDGES[index]
        label = f"{lower}" if lower == upper else f"{lower} to {upper}"
        rmse = {
            name: np.sqrt(sums[index] / cell_counts[index]) for name, sums in squared_errors.items()
        }
        rows.append(
            _GapLengthRow(
                label=f"{lower} or more" if index == bins[-1] else label,
                cell_count=int(cell_counts[index]),
                rmse_by_setting=rmse,
                gain=1 - rmse["federated"] / rmse["naive"] if rmse["naive"] else None,
            )
        )
    return rows
