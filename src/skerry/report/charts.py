"""Charts as inline SVG.

They contain only marks, numbers and dates. Titles and legends are HTML, so user-supplied names
wrap, need no font and are never parsed as mathtext.
"""

import hashlib
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from skerry.report.templating import GRIDLINE_COLOR, MUTED_COLOR, assign_colors

CHART_WIDTH, CHART_HEIGHT = 460, 230
MAX_POINT_COUNT = 360
_DIGIT_WIDTH = 9
_LINE_STYLES = {"naive": (0, (1, 2)), "climatology": (0, (1, 2)), "pooled": (0, (4, 2.5))}
_RC_PARAMS: dict[Any, Any] = {
    **{key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"},
    "svg.fonttype": "none",
    "svg.hashsalt": "skerry",
    "path.simplify": False,
    "font.size": 12,
    "axes.edgecolor": MUTED_COLOR,
    "axes.formatter.limits": (-4, 7),
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.xmargin": 0.02,
    "grid.color": GRIDLINE_COLOR,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "ytick.left": False,
    "lines.linewidth": 1.8,
    "lines.markersize": 4,
    "lines.solid_capstyle": "round",
}
# Matplotlib's settings are global, and a hub renders from several threads.
_RENDER_LOCK = Lock()

type AxisType = Literal["number", "count", "time"]


@contextmanager
def use_chart_style() -> Iterator[None]:
    with _RENDER_LOCK, mpl.rc_context(_RC_PARAMS):
        yield


def render_chart(
    plot: Callable[[Axes], None], description: str, x_type: AxisType = "number"
) -> Markup:
    """Call `plot` on empty axes, and return an SVG element with `description` as its ARIA label."""
    with use_chart_style():
        axes = _reset_axes(x_type)
        plot(axes)
        tick_labels = axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks()))
        left = (12 + _DIGIT_WIDTH * max(map(len, tick_labels))) / CHART_WIDTH
        axes.set_position((left, 0.13, 0.96 - left, 0.8))
        buffer = io.StringIO()
        axes.get_figure(root=True).savefig(buffer, format="svg", transparent=True)  # type: ignore[union-attr]
    start_tag = Markup('<svg class="chart" viewBox="0 0 {} {}" role="img" aria-label="{}">')
    return start_tag.format(CHART_WIDTH, CHART_HEIGHT, description) + Markup(
        _minify_svg(buffer.getvalue(), description)
    )


def render_line_chart(
    x: np.ndarray,
    series: Mapping[str, np.ndarray],
    description: str,
    palette: Mapping[str, str] | None = None,
    from_zero: bool = False,
) -> Markup:
    """Render a line for each of `series`, colored by `palette`. A series may end before `x`."""
    palette = palette or assign_colors(series)

    def plot_lines(axes: Axes) -> None:
        for name, values in series.items():
            plot_line(axes, x[: len(values)], values, name, palette[name])
        if from_zero:
            axes.set_ylim(0, axes.dataLim.y1 * 1.08 if 0 < axes.dataLim.y1 < np.inf else 1)

    return render_chart(plot_lines, description, "count" if x.dtype.kind == "i" else "number")


def plot_line(
    axes: Axes, x: np.ndarray, y: np.ndarray, name: str, color: str, **style: Any
) -> None:
    """Plot setting `name` as a line, with a marker on each isolated point."""
    x, y = downsample_values(x), downsample_values(y)
    is_valid = np.pad(~np.isnan(y), 1)
    has_marker = is_valid[1:-1] & (~(is_valid[:-2] | is_valid[2:]) | (len(y) <= 12))
    default_style: dict[str, Any] = {
        "linestyle": _LINE_STYLES.get(name, "-"),
        "zorder": 2 + (name == "federated") + 2 * (name == "pooled"),
        "marker": "o" if has_marker.any() else "",
        "markevery": has_marker,
    }
    axes.plot(x, y, color=color, **default_style | style)


def downsample_values(values: np.ndarray) -> np.ndarray:
    """Return the means of at most MAX_POINT_COUNT bins of `values`, ignoring non-finite ones."""
    values = np.asarray(values, np.float64)
    starts = np.arange(0, len(values), -(-len(values) // MAX_POINT_COUNT) or 1)
    is_valid = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.where(is_valid, values, 0), starts) / np.add.reduceat(
            is_valid, starts
        )


def _reset_axes(x_type: AxisType) -> Axes:
    axes = _get_cached_axes(x_type)
    for artist in [*axes.lines, *axes.collections, *axes.patches, *axes.images, *axes.texts]:
        artist.remove()
    axes.relim()
    axes.set(xlim=(0, 1), ylim=(0, 1), autoscale_on=True)
    return axes


@cache
def _get_cached_axes(x_type: AxisType) -> Axes:
    """Return reusable axes for `x_type`. Creating axes is slower than drawing on them."""
    axes = Figure((CHART_WIDTH / 72, CHART_HEIGHT / 72)).add_subplot()
    configure_axes(axes, x_type)
    return axes


def configure_axes(axes: Axes, x_type: AxisType) -> None:
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.grid(axis="y")
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if x_type == "time":
        locator = AutoDateLocator(minticks=2, maxticks=6, interval_multiples=False)
        formats = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%S s"]
        zero_formats = ["%Y", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M"]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(
            ConciseDateFormatter(
                locator, formats=formats, zero_formats=zero_formats, show_offset=False
            )
        )
    else:
        is_integer = x_type == "count"
        axes.xaxis.set_major_locator(
            MaxNLocator(
                7 if is_integer else 5, steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=1
            )
        )
        axes.xaxis.set_major_formatter(ScalarFormatter())


def _minify_svg(svg: str, salt: str) -> str:
    """Return the minified body of Matplotlib's `svg`, with ids prefixed by a salted hash."""
    svg = svg[svg.index('<g id="figure_1">') :].rstrip()
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(r"(\.\d)\d+(?= )", r"\1", svg)
    svg = re.sub(r"\s*\n\s*(?:L )?", " ", svg).replace("> <", "><")
    svg = re.sub(r'font[^:;"]*: [^;"]*; ?| transform="rotate\(-0 [^"]*"', "", svg)
    prefix = hashlib.sha256((salt + svg).encode(errors="replace")).hexdigest()[:6]
    return re.sub(r'( id="|href="#|url\(#)', rf"\1c{prefix}", svg)
