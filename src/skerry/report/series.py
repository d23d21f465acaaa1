"""What the series reports share: charts of predictions and observations, and the timeline."""

from dataclasses import dataclass
from itertools import groupby, islice, zip_longest

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from skerry.data.resampling import Frequency
from skerry.data.standards import AqiCategory
from skerry.datasets.time_splits import TimeSplit
from skerry.report import charts
from skerry.report.view import MAX_LISTED_OWNERS, ReportView, sample_evenly
from skerry.storage.serialization import Arrays
from skerry.tasks.series.panel import to_epoch_seconds
from skerry.tasks.series.records import SeriesReportData
from skerry.tasks.series.spec import SECONDS_PER_DAY

_MAX_EXCERPT_COUNT = 32
_MONTHS_PER_UNIT = {"year": 12, "month": 1}
_SECONDS_PER_UNIT = {"day": SECONDS_PER_DAY, "hour": 3600, "minute": 60}


@dataclass(frozen=True)
class ExcerptChart:
    owner: str
    target: str
    site: str
    time_range: tuple[str, str]
    chart: Markup


@dataclass(frozen=True)
class OwnerTimeline:
    name: str
    coverage_path: str
    boundary_percentages: np.ndarray
    """The positions of `train_end`, `valid_start` and `test_start` along the timeline."""
    empty_columns: list[str]
    row_counts: dict[str, int]


@dataclass(frozen=True)
class Timeline:
    periods: dict[str, tuple[str | None, str | None]]
    """Each period's first and last time, or None where that is not known."""
    owners: list[OwnerTimeline]


def format_duration(step: Frequency, count: int) -> str:
    """Format `count` steps in the largest unit that divides them, such as "36 hours"."""
    if step.calendar and step.fixed == _SECONDS_PER_UNIT["day"]:
        return f"{count} sampling day{'s' * (count > 1)}"
    unit_sizes = {**(_MONTHS_PER_UNIT if step.months else _SECONDS_PER_UNIT), "second": 1}
    total = count * (step.months or step.fixed)
    unit, size = next(
        (unit, size)
        for unit, size in unit_sizes.items()
        if total % size == 0 and (count == 1 or total > size)
    )
    return f"{total // size} {unit}{'s' * (total > size)}"


def render_excerpts(
    view: ReportView, step: Frequency, min_step_count: int, bands: tuple[AqiCategory, ...] = ()
) -> list[ExcerptChart]:
    """Render up to `_MAX_EXCERPT_COUNT` excerpts, alternating between the targets."""
    by_owner = view.get_report_data(SeriesReportData)
    max_per_target = -(-_MAX_EXCERPT_COUNT // len(view.targets))
    by_target = [
        sample_evenly(
            [
                (owner, target, excerpt)
                for owner, data in by_owner.items()
                if (excerpt := data.excerpts[index])
            ],
            max_per_target,
        )
        for index, target in enumerate(view.targets)
    ]
    interleaved = (entry for group in zip_longest(*by_target) for entry in group if entry)
    label = "Filled" if view.fills_input else "Forecast"
    step_count = max(168 if step.seconds < SECONDS_PER_DAY else 90, min_step_count)
    rendered = []
    for owner, target, excerpt in islice(interleaved, _MAX_EXCERPT_COUNT):
        stop = np.flatnonzero(~np.isnan(excerpt.observed)).max(initial=0) + 1
        steps = slice(max(0, stop - step_count), stop)
        times = excerpt.times[steps]
        series = {"observed": excerpt.observed, **excerpt.predicted}
        chart = _render_prediction_chart(
            view,
            times / SECONDS_PER_DAY,
            {name: values[steps] for name, values in series.items()},
            bands if target == "AQI" else (),
            f"{label} and observed {target} at {owner}",
        )
        time_range = _format_timestamp(times[0], step), _format_timestamp(times[-1], step)
        rendered.append(ExcerptChart(owner, target, excerpt.site, time_range, chart))
    return rendered


def build_timeline(view: ReportView, step: Frequency) -> Timeline:
    """Return the split's periods, and the target coverage of each owner that has series data."""
    split = view.run_result.statistics.split
    assert isinstance(split, TimeSplit)

    def format_tick(tick: int) -> str:
        return _format_timestamp(to_epoch_seconds(step.to_timestamps(np.array([tick])))[0], step)

    # A private job knows its boundaries, but not where the owners' data starts and ends.
    first_time = None if split.end is None else format_tick(split.start)
    last_time = None if split.end is None else format_tick(split.end - 1)
    periods: dict[str, tuple[str | None, str | None]] = {
        "training": (first_time, format_tick(split.train_end - 1))
    }
    if split.valid_start < split.test_start:
        periods["validation"] = format_tick(split.valid_start), format_tick(split.test_start - 1)
    periods["test"] = format_tick(split.test_start), last_time

    coverages = {
        owner: data.coverage for owner, data in view.get_report_data(SeriesReportData).items()
    }
    ticks = np.array([split.train_end, split.valid_start, split.test_start])
    split_times = to_epoch_seconds(step.to_timestamps(ticks))
    times = np.concatenate([split_times, *(coverage.bin_edges for coverage in coverages.values())])
    time_range = [times.min(), times.max() + 1]
    owners = []
    for owner, coverage in islice(coverages.items(), MAX_LISTED_OWNERS):
        edges = np.interp(coverage.bin_edges, time_range, [0, 1000])
        boundaries = split_times if coverage.split_times is None else coverage.split_times
        owners.append(
            OwnerTimeline(
                name=owner,
                coverage_path=_build_coverage_path(edges, coverage.by_target),
                boundary_percentages=np.interp(boundaries, time_range, [0, 100]).round(1),
                empty_columns=[name for name, value in coverage.by_column.items() if not value],
                row_counts=view.owner_results[owner].row_counts,
            )
        )
    return Timeline(periods, owners)


def _format_timestamp(seconds: int, step: Frequency) -> str:
    time = np.datetime64(int(seconds), "s")
    text = np.datetime_as_string(time, "D" if step.seconds >= SECONDS_PER_DAY else "m")
    return text.replace("T", " ")


def _render_prediction_chart(
    view: ReportView,
    days: np.ndarray,
    series: Arrays,
    bands: tuple[AqiCategory, ...],
    description: str,
) -> Markup:
    def plot_predictions(axes: Axes) -> None:
        for level in (95, 80):
            if f"lower_{level}" in series:
                bounds = days, series[f"lower_{level}"], series[f"upper_{level}"]
                x, lower, upper = map(charts.downsample_values, bounds)
                color = view.colors["federated"]
                axes.fill_between(x, lower, upper, color=color, alpha=0.14, linewidth=0)
        for name, width in (("observed", 1.1), ("federated", 1.6)):
            charts.plot_line(axes, days, series[name], name, view.colors[name], linewidth=width)
        if len(days) == 1:
            axes.set_xlim(days[0] - 2, days[0] + 2)
        if bands:
            _plot_aqi_bands(axes, bands)

    return charts.render_chart(plot_predictions, description, "time")


def _plot_aqi_bands(axes: Axes, bands: tuple[AqiCategory, ...]) -> None:
    """Shade each AQI category faintly behind the lines, and opaquely along the left edge."""
    top = max(axes.get_ylim()[1], 1.2 * bands[0].upper)
    for lower, band in zip([0, *(band.upper for band in bands)], bands, strict=False):
        if lower < top:
            upper = min(band.upper, top)
            axes.axhspan(lower, upper, alpha=0.09, color=band.colour, linewidth=0, zorder=0)
            axes.axhspan(lower, upper, xmax=0.012, color=band.colour, linewidth=0, zorder=0)
    axes.set_ylim(0, top)


def _build_coverage_path(edges: np.ndarray, fractions: np.ndarray) -> str:
    """Return the SVG path of a step function whose height is 10 where no value is missing."""
    bins = zip(np.ceil(10 * fractions.mean(0).round(2)).clip(0, 10), edges[1:], strict=True)
    runs = groupby(bins, key=lambda height_and_edge: height_and_edge[0])
    segments = "".join(f"V{10 - height:.0f}H{list(run)[-1][1]:.0f}" for height, run in runs)
    return f"M{edges[0]:.0f} 10{segments}V10z"
