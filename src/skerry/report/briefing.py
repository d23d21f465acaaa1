"""A forecast briefing, as a page or an image: recent readings, the forecast and its thresholds."""

import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from skerry.config import Job
from skerry.data.prediction_columns import parse_quantile, parse_threshold
from skerry.data.resampling import DAILY, Frequency
from skerry.data.standards import STANDARDS
from skerry.data.table import SITE_COLUMN, TIME_COLUMN, Table
from skerry.data.unit_names import format_display_unit
from skerry.errors import format_list, shorten_text, warn_user
from skerry.report import charts, templating
from skerry.report.templating import MUTED_COLOR, TEXT_COLOR, format_percent
from skerry.report.view import sample_evenly

MAX_PAGE_CHARTS, MAX_IMAGE_CHARTS, MAX_SUMMARY_ROWS = 24, 12, 1000
_MAX_LEAD_ROWS, _MAX_QUANTILE_COUNT, _MAX_DRAWN_THRESHOLDS = 48, 9, 4
_MIN_RECENT_STEPS, _RECENT_HORIZONS = 24, 2
_SERIES_KEY = ("owner", "site", "target")
_FORECAST_COLOR, _THRESHOLD_COLOR = templating.assign_colors(["federated"])["federated"], "#c0392b"
_BAND_OPACITY, _LABEL_HEIGHT = 0.14, 0.07


@dataclass(frozen=True)
class SeriesForecast:
    """One target's forecast at one site."""

    label: str
    target: str
    unit: str
    rows: pl.DataFrame
    readings: pl.DataFrame
    """Columns time and value, up to the origin."""
    probabilities: dict[float, str]
    """By threshold, its column of exceedance probabilities."""
    thresholds: list[float]
    quantile_columns: list[str]
    """In ascending order."""

    @property
    def title(self) -> str:
        return f"{self.target} ({self.unit})" if self.unit else self.target

    @property
    def peak(self) -> dict[str, Any]:
        return self.rows.row(self.rows["predicted"].arg_max() or 0, named=True)

    @property
    def peak_probabilities(self) -> dict[float, float]:
        return {
            threshold: float(np.nanmax(self.rows[column].to_numpy()))
            for threshold, column in self.probabilities.items()
        }

    def describe_risks(self) -> str:
        risks = list(self.peak_probabilities.items())[:_MAX_DRAWN_THRESHOLDS]
        texts = [f"above {threshold:g}: up to {format_percent(p, 0)}" for threshold, p in risks]
        return f"Chance {'; '.join(texts)}" if texts else ""


class Briefing:
    """The series with the highest exceedance probability come first."""

    def __init__(
        self,
        job: Job,
        forecasts: pl.DataFrame,
        tables: Mapping[str, Table],
        units: Mapping[str, str],
        notes: list[str],
    ) -> None:
        self._job, self._tables, self._units, self.notes = job, tables, units, notes
        self._frequency = Frequency.parse(job.every or "")
        self._is_utc = bool(getattr(forecasts.schema["time"], "time_zone", None))
        self._has_unique_sites = (
            forecasts.select("owner", "site").n_unique() == forecasts["site"].n_unique()
        )
        self._thresholds = _parse_columns(forecasts, parse_threshold)
        self._quantiles = _parse_columns(forecasts, parse_quantile)
        frame = forecasts.with_columns(pl.col("origin", "time").dt.replace_time_zone(None))
        self.omitted = [
            f"{target} at {self._format_site(owner, site)} ({reason})"
            for owner, site, target, reason in frame.filter(pl.col("time").is_null())[
                [*_SERIES_KEY, "model"]
            ].rows()
        ]
        frame = frame.drop_nulls("time")
        self.origin_range = list(
            dict.fromkeys(map(self.format_time, frame["origin"].sort()[[0, -1]]))
        )
        self.end = self.format_time(frame["time"].max())
        risks = [pl.col(name).max().over(_SERIES_KEY) for name in self._thresholds.values()]
        if risks:
            frame = frame.sort(risks[::-1], descending=True, nulls_last=True, maintain_order=True)
        groups = frame.partition_by(_SERIES_KEY)
        self.series_count, self.is_ranked = len(groups), bool(risks) and len(groups) > 1
        self._site_frames: dict[str, dict[tuple[Any, ...], pl.DataFrame]] = {}
        self.series = list(map(self._build_series, groups[:MAX_SUMMARY_ROWS]))

    @property
    def title(self) -> str:
        labels = {series.label for series in self.series}
        location = f" at {shorten_text(labels.pop(), 60)}" if len(labels) == 1 else ""
        return f"Forecast of {format_list(self._job.target, 3)}{location}"

    @property
    def subtitle(self) -> str:
        clock = " UTC" if self._is_utc else ""
        return f"From readings up to {' to '.join(self.origin_range)}, until {self.end}{clock}"

    def format_time(self, time: Any) -> str:
        return f"{time:%F}" if self._frequency.base.seconds >= DAILY.seconds else f"{time:%F %R}"

    def render_html(self) -> str:
        shown = self.series[:MAX_PAGE_CHARTS]
        return (
            templating.get_template_environment()
            .get_template("briefing.html")
            .render(
                briefing=self,
                figures=[
                    (series, _render_chart(series), _list_lead_rows(series)) for series in shown
                ],
                legend_items=_list_legend_items(shown),
                thresholds=list(self._thresholds),
            )
        )

    def render_png(self) -> bytes:
        shown, buffer = self.series[:MAX_IMAGE_CHARTS], io.BytesIO()
        with charts.use_chart_style(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self._draw_figure(shown).savefig(buffer, format="png", dpi=110)
        if any("Glyph" in str(warning.message) for warning in caught):
            warn_user("The image's font lacks some characters of the names. A .html has them all.")
        return buffer.getvalue()

    def _draw_figure(self, shown: list[SeriesForecast]) -> Figure:
        column_count = 1 if len(shown) == 1 else 2 if len(shown) <= 4 else 3
        row_count = -(-len(shown) // column_count)
        footer = [shorten_text(line, 130) for line in self._list_footer_lines(len(shown))]
        width, height = (
            max(10, 5 * column_count),
            max(4.2, 3.1 * row_count) + 1.5 + 0.2 * len(footer),
        )
        figure = Figure((width, height))
        grid = figure.add_gridspec(
            row_count,
            column_count,
            left=0.8 / width,
            right=1 - 0.3 / width,
            top=1 - 1.65 / height,
            bottom=(0.5 + 0.2 * len(footer)) / height,
            hspace=0.5,
            wspace=0.18,
        )
        style: dict[str, Any] = {"parse_math": False, "color": MUTED_COLOR, "fontsize": 10}
        heading = style | {"color": TEXT_COLOR, "fontweight": "bold", "fontsize": 12}
        left = 0.3 / width
        figure.text(
            left, 1 - 0.4 / height, shorten_text(self.title, 70), **heading | {"fontsize": 16}
        )
        figure.text(left, 1 - 0.68 / height, self.subtitle, **style | {"fontsize": 11})
        figure.text(left, 0.1 / height, "\n".join(footer), va="bottom", **style | {"fontsize": 9})
        handles = [
            Patch(color=color, label=label, linewidth=0)
            if line_style == "band"
            else Line2D([], [], color=color, label=label, linestyle=line_style)
            for label, color, line_style in _list_legend_items(shown)
        ]
        anchor = 0.2 / width, 1 - 0.75 / height
        figure.legend(
            handles=handles,
            loc="upper left",
            bbox_to_anchor=anchor,
            ncols=len(handles),
            frameon=False,
            fontsize=10,
        )
        max_length = 100 if column_count == 1 else 44
        for index, series in enumerate(shown):
            axes = figure.add_subplot(grid[index])
            charts.configure_axes(axes, "time")
            axes.tick_params(labelsize=10)
            _plot_series(axes, series)
            title = shorten_text(f"{series.label}: {series.title}", max_length)
            axes.set_title(title, loc="left", pad=20 if series.probabilities else 6, **heading)
            risks = shorten_text(series.describe_risks(), max_length + 14)
            axes.text(0, 1.02, risks, transform=axes.transAxes, va="bottom", **style)
        return figure

    def _list_footer_lines(self, shown_count: int) -> list[str]:
        lines = self.notes[:3]
        if self.omitted:
            lines.append(f"No forecast: {format_list(self.omitted, 2)}.")
        if shown_count < self.series_count:
            order = (
                "with the highest chance of exceeding a threshold" * self.is_ranked
                or "that come first"
            )
            lines.append(f"These are the {shown_count} of {self.series_count:,} forecasts {order}.")
        return lines

    def _format_site(self, owner: str, site: str) -> str:
        return site if self._has_unique_sites else f"{owner}, {site}"

    def _build_series(self, rows: pl.DataFrame) -> SeriesForecast:
        owner, site, target, origin = rows[[*_SERIES_KEY, "origin"]].row(0)
        probabilities = {key: name for key, name in self._thresholds.items() if rows[name].count()}
        thresholds = list(probabilities)
        if self._job.standard and target == "AQI":
            thresholds = sorted({*thresholds, STANDARDS[self._job.standard].bad_above})
        step_count = max(_MIN_RECENT_STEPS, _RECENT_HORIZONS * rows.height)
        start = origin - timedelta(seconds=step_count * self._frequency.seconds)
        return SeriesForecast(
            label=self._format_site(owner, site),
            target=target,
            unit=format_display_unit(self._units.get(target, "")),
            rows=rows,
            readings=self._get_readings(owner, site, target).filter(
                pl.col("time").is_between(start, origin)
            ),
            probabilities=probabilities,
            thresholds=thresholds,
            quantile_columns=[name for name in self._quantiles.values() if rows[name].count()],
        )

    def _get_readings(self, owner: str, site: str, target: str) -> pl.DataFrame:
        if owner not in self._site_frames:
            self._site_frames[owner] = self._tables[owner].frame.partition_by(
                SITE_COLUMN, as_dict=True
            )
        frame = self._site_frames[owner].get((site,))
        if frame is None or target not in frame:
            return pl.DataFrame(schema={"time": pl.Datetime("us"), "value": pl.Float64})
        return pl.DataFrame({"time": frame[TIME_COLUMN], "value": frame[target]}).drop_nulls()


def _parse_columns(frame: pl.DataFrame, parse: Callable[[str], float | None]) -> dict[float, str]:
    """Return the columns of `frame` from whose names `parse` gets a number, by that number."""
    return dict(sorted((key, name) for name in frame.columns if (key := parse(name)) is not None))


def _list_legend_items(shown: list[SeriesForecast]) -> list[tuple[str, str, str]]:
    """Return the label, color and line style of each kind of mark in the charts of `shown`."""
    items = [("observed", TEXT_COLOR, "solid"), ("forecast", _FORECAST_COLOR, "solid")]
    for level, alpha in (80, "44"), (95, "24"):
        if any(_has_band(series, level) for series in shown):
            items.append((f"{level}% interval", _FORECAST_COLOR + alpha, "band"))
    if columns := shown[0].quantile_columns:
        items.append((" and ".join(sample_evenly(columns, 2)), _FORECAST_COLOR, "dotted"))
    if any(series.thresholds for series in shown):
        items.append(("threshold", _THRESHOLD_COLOR, "dashed"))
    return items


def _has_band(series: SeriesForecast, level: int) -> bool:
    return f"lower_{level}" in series.rows and bool(series.rows[f"lower_{level}"].count())


def _list_lead_rows(series: SeriesForecast) -> pl.DataFrame:
    bounds = ["lower_80", "upper_80"] * _has_band(series, 80)
    quantiles = sample_evenly(series.quantile_columns, _MAX_QUANTILE_COUNT)
    rows = series.rows[["time", "predicted", *bounds, *quantiles, *series.probabilities.values()]]
    return rows[sample_evenly(range(rows.height), _MAX_LEAD_ROWS)]


def _render_chart(series: SeriesForecast) -> Markup:
    description = f"Recent and forecast {series.target} at {series.label}"
    return charts.render_chart(lambda axes: _plot_series(axes, series), description, "time")


def _plot_series(axes: Axes, series: SeriesForecast) -> None:
    rows, origin = series.rows, date2num(series.rows["origin"][0])
    days, values = date2num(series.readings["time"].to_numpy()), series.readings["value"].to_numpy()
    # The forecast continues from the reading at its origin, if there is one.
    anchor = values[-1:] if len(days) and days[-1] == origin else values[:0]
    forecast_days = np.append([origin] * len(anchor), date2num(rows["time"].to_numpy()))
    if len(days) > 2:  # Break the line at each gap.
        gaps = np.flatnonzero(np.diff(days) > 3.5 * np.median(np.diff(days))) + 1
        days, values = np.insert(days, gaps, days[gaps]), np.insert(values, gaps, np.nan)
    if len(days):
        charts.plot_line(axes, days, values, "observed", TEXT_COLOR, linewidth=1.2)

    def get_line(column: str) -> np.ndarray:
        return np.append(anchor, rows[column].to_numpy())

    for level in (95, 80):
        if _has_band(series, level):
            bounds = forecast_days, get_line(f"lower_{level}"), get_line(f"upper_{level}")
            x, lower, upper = map(charts.downsample_values, bounds)
            style: dict[str, Any] = {"color": _FORECAST_COLOR, "alpha": _BAND_OPACITY}
            if len(x) == 1:
                axes.vlines(x, lower, upper, linewidth=16, **style)
            else:
                axes.fill_between(x, lower, upper, linewidth=0, **style)
    for column in sample_evenly(series.quantile_columns, 2):
        line = get_line(column)
        charts.plot_line(
            axes,
            forecast_days,
            line,
            column,
            _FORECAST_COLOR,
            linewidth=1,
            linestyle="dotted",
            marker="",
        )
    charts.plot_line(axes, forecast_days, get_line("predicted"), "federated", _FORECAST_COLOR)
    axes.axvline(origin, color=MUTED_COLOR, linewidth=0.7)
    _plot_thresholds(axes, series.thresholds)


def _plot_thresholds(axes: Axes, thresholds: list[float]) -> None:
    """Draw the thresholds that are near enough to the data to leave its variation visible."""
    lower, upper = axes.dataLim.intervaly
    margin = 4 * (upper - lower) or np.inf
    near = [value for value in thresholds if lower - margin <= value <= upper + margin]
    for threshold in sample_evenly(near, _MAX_DRAWN_THRESHOLDS):
        axes.axhline(threshold, color=_THRESHOLD_COLOR, linewidth=1.1, linestyle="dashed")
        label_top = threshold + _LABEL_HEIGHT * (max(upper, threshold) - lower)
        axes.update_datalim([(axes.dataLim.x0, threshold), (axes.dataLim.x0, label_top)])
        axes.text(
            0.005,
            threshold,
            f"{threshold:g}",
            transform=axes.get_yaxis_transform(),
            va="bottom",
            color=_THRESHOLD_COLOR,
            fontsize=10,
        )
    axes.autoscale_view()
