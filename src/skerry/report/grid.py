"""A grid's report sections: skill by lead, region and round, forecast maps, and robustness."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
from markupsafe import Markup

from skerry.data.resampling import Frequency
from skerry.datasets.grid.feature_spec import SECONDS_PER_DAY
from skerry.datasets.grid.records import ForecastMaps, GridStatistics
from skerry.errors import format_list
from skerry.report import charts
from skerry.report.findings import ALL_OWNERS
from skerry.report.maps import ColorScale, MapAxes, MapMosaic
from skerry.report.series import build_timeline, format_duration
from skerry.report.view import MAX_LISTED_OWNERS, ReportView, sample_evenly
from skerry.tasks.grid.scoring import GridReportData

_MAX_MAPPED_TARGETS, _MAX_LEAD_COUNT = 4, 6


class SkillChart(NamedTuple):
    target: str
    metric: str
    chart: Markup


class TargetMaps(NamedTuple):
    scales: list[ColorScale]
    """Of the forecast, the observations and the error."""
    images_by_lead: dict[str, list[str]]
    """By formatted lead, an image for each of `scales`."""


class MapSection(NamedTuple):
    origin: str
    axes: MapAxes
    targets: dict[str, TargetMaps]


class ScorecardRow(NamedTuple):
    """One region's values at each lead."""

    rmse: np.ndarray
    reference_rmse: np.ndarray
    relative_change: np.ndarray


class Scorecard(NamedTuple):
    setting: str
    reference: str
    targets: dict[str, dict[str, ScorecardRow]]
    """By target and region."""


class RobustnessRow(NamedTuple):
    target: str
    setting: str
    rmse: float
    swapped_rmse: float
    rmse_growth: float | None
    acc: float | None
    swapped_acc: float | None


def build_context(view: ReportView) -> dict[str, object]:
    statistics = view.get_statistics(GridStatistics)
    step = Frequency.parse(statistics.split.frequency)
    horizon = step.count_steps(view.job.horizon or "", "horizon")
    # Tables show whole days if the horizon has at least three.
    has_three_days = horizon * step.seconds >= 3 * SECONDS_PER_DAY
    lead_stride = max(1, SECONDS_PER_DAY // step.seconds) if has_three_days else 1
    table_leads = sorted({1, *range(lead_stride, horizon, lead_stride), horizon})
    is_in_days = lead_stride > 1 or step.seconds >= SECONDS_PER_DAY
    lead_times = (
        np.arange(1, horizon + 1) * step.seconds / (SECONDS_PER_DAY if is_in_days else 3600)
    )
    channels = view.job.domain.channels if view.job.domain else ()
    ratios = {target: _compute_persistence_ratios(view, target, horizon) for target in view.targets}
    report_data = list(view.get_report_data(GridReportData).values())
    return {
        "about": f"Fields up to {format_duration(step, horizon)} ahead",
        "naive": "Persistence: the last field stays",
        "units": {channel.name: channel.units for channel in channels},
        "lead_axis_label": "days ahead" if is_in_days else "hours ahead",
        "lead_charts": _render_lead_charts(view, lead_times),
        "lead_labels": {
            lead: format_duration(step, lead)
            for lead in sample_evenly(table_leads, _MAX_LEAD_COUNT)
        },
        "persistence_ratios": ratios,
        "maps": _render_maps(view, step),
        "scorecard": _build_scorecard(view, report_data),
        "swap_fraction": statistics.swap_fraction,
        "robustness_rows": _build_robustness_rows(view),
        "round_charts": _render_round_charts(view),
        "monitored_lead": format_duration(step, statistics.monitored_lead),
        "climatology": report_data[0].climatology_description if report_data else "",
        "timeline": build_timeline(view, step),
        "cautions": [
            *_build_persistence_warnings(view, ratios, step),
            *_build_climatology_warnings(view, step, horizon),
        ],
    }


def _render_lead_charts(view: ReportView, lead_times: np.ndarray) -> list[SkillChart]:
    rendered = []
    for target in view.targets:
        for metric in ("rmse", "acc"):
            series = view.get_scores_by_lead(target, len(lead_times), metric)
            if series and len(lead_times) > 1:
                chart = charts.render_line_chart(
                    lead_times, series, f"{target}: {metric} by lead", view.colors, metric == "rmse"
                )
                rendered.append(SkillChart(target, metric, chart))
    return rendered


def _compute_persistence_ratios(
    view: ReportView, target: str, horizon: int
) -> dict[str, np.ndarray]:
    """Return, by owner, the ratio of the federated RMSE to that of persistence at each lead."""
    scores = view.findings.scores.drop_nulls("lead").filter(
        pl.col("setting").is_in(["federated", "naive"]), target=target, metric="rmse"
    )
    ratios = {}
    for (owner,), rows in scores.group_by("owner", maintain_order=True):
        errors = np.full((2, horizon), np.nan)
        setting_indices = (rows["setting"] == "naive").to_numpy().astype(int)
        errors[setting_indices, rows["lead"].to_numpy() - 1] = rows["value"]
        ratios[owner] = errors[0] / np.where(errors[1] > 0, errors[1], np.nan)
    return dict(sample_evenly(list(ratios.items()), MAX_LISTED_OWNERS))


def _build_persistence_warnings(
    view: ReportView, ratios: Mapping[str, Mapping[str, np.ndarray]], step: Frequency
) -> list[str]:
    """Warn of leads at which persistence is better, which a verdict over all leads can hide."""
    cases = [
        ("the whole domain" if owner == ALL_OWNERS else owner)
        + f" for {target}" * (len(ratios) > 1)
        + f" (first at {format_duration(step, int((ratio >= 1).argmax()) + 1)})"
        for target, by_owner in ratios.items()
        for owner, ratio in by_owner.items()
        if (ratio >= 1).any()
        and (scores := view.get_scores(owner, target))["federated"] < scores["naive"]
    ]
    return [f"At some leads, persistence is better in {format_list(cases, 6)}."] if cases else []


def _build_climatology_warnings(view: ReportView, step: Frequency, horizon: int) -> list[str]:
    cases = []
    for target in view.targets:
        errors = view.get_scores_by_lead(target, horizon)
        if errors and (is_worse := errors["federated"] >= errors["climatology"])[-1]:
            first_lead = horizon + 1 - int(np.append(is_worse[::-1], False).argmin())
            cases.append(f"{target} from {format_duration(step, first_lead)} on")
    return [f"Climatology is a better forecast of {format_list(cases, 6)}."] if cases else []


def _render_maps(view: ReportView, step: Frequency) -> MapSection | None:
    tiles = [tile for tile in view.get_explanations(ForecastMaps) if tile.observed.size]
    if not tiles:
        return None
    assert view.job.domain
    origin, leads = min(tile.origin for tile in tiles), tiles[0].leads
    tiles = [tile for tile in tiles if tile.origin == origin]
    mosaic = MapMosaic(view.job.domain, tiles)
    all_predicted = mosaic.merge_values([tile.predicted for tile in tiles])
    all_observed = mosaic.merge_values([tile.observed for tile in tiles])
    targets = {}
    for index, target in enumerate(view.targets[:_MAX_MAPPED_TARGETS]):
        predicted, observed = all_predicted[:, index], all_observed[:, index]
        errors, value_scale = predicted - observed, ColorScale.from_values(observed)
        scales = [value_scale, value_scale, ColorScale.from_values(errors, signed=True)]
        images_by_lead = {
            format_duration(step, lead): list(
                map(ColorScale.render_image, scales, fields, strict=True)
            )
            for lead, *fields in zip(leads, predicted, observed, errors, strict=True)
        }
        targets[target] = TargetMaps(scales, images_by_lead)
    return MapSection(origin, mosaic.compute_axes(), targets)


def _build_scorecard(view: ReportView, report_data: list[GridReportData]) -> Scorecard | None:
    """Compare the federated RMSE with that of `pooled`, or else `alone`, by region and lead."""
    reference = "pooled" if "pooled" in view.settings else "alone"
    if not report_data or reference not in view.compared_settings:
        return None
    setting = "federated" if reference == "pooled" else view.verdict_setting
    totals = (
        np.sum([data.scorecard_sums[name] for data in report_data], 0)
        for name in (setting, reference)
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        rmse, reference_rmse = (np.sqrt(sums[..., 0] / sums[..., 1]) for sums in totals)
        changes = rmse / reference_rmse - 1
    targets = {
        target: {
            region: ScorecardRow(rmse[r, t], reference_rmse[r, t], changes[r, t])
            for r, region in enumerate(report_data[0].scorecard_regions)
            if np.isfinite(changes[r, t]).any()
        }
        for t, target in enumerate(view.targets)
    }
    return Scorecard(setting, reference, targets) if any(targets.values()) else None


def _build_robustness_rows(view: ReportView) -> list[RobustnessRow]:
    rows = []
    for target in view.targets:
        rmse, acc, swapped_rmse, swapped_acc = (
            view.get_scores(view.subject, target, metric)
            for metric in ("rmse", "acc", "rmse_swapped", "acc_swapped")
        )
        rows += [
            RobustnessRow(
                target=target,
                setting=setting,
                rmse=rmse[setting],
                swapped_rmse=swapped,
                rmse_growth=swapped / rmse[setting] - 1 if rmse[setting] else None,
                acc=acc.get(setting),
                swapped_acc=swapped_acc.get(setting),
            )
            for setting, swapped in swapped_rmse.items()
            if setting != "climatology"
        ]
    return rows


def _render_round_charts(view: ReportView) -> list[SkillChart]:
    curves = {name: np.array(curve, float) for name, curve in view.run_result.skill_curves.items()}
    rounds = np.arange(1, max(map(len, curves.values()), default=0) + 1)
    if len(rounds) < 2:
        return []
    rendered = []
    for index, target in enumerate(view.targets):
        series = {name: curve[:, index] for name, curve in curves.items()}
        chart = charts.render_line_chart(rounds, series, f"{target}: ACC by round", view.colors)
        rendered.append(SkillChart(target, "acc", chart))
    return rendered
