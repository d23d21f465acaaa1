"""The template environment, colors and number formats that all HTML pages share."""

import math
from collections.abc import Iterable
from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from skerry.errors import format_list

TEXT_COLOR, MUTED_COLOR, GRIDLINE_COLOR = "#17242e", "#5b6a76", "#e1e6ea"
_SETTING_COLORS = {
    "observed": TEXT_COLOR,
    "naive": "#8d99a3",
    "alone": "#d9822b",
    "federated": "#0b6fa4",
    "federated-own": "#3cb0a6",
    "climatology": "#b5a14a",
    "nwp": "#b5a14a",
    "shared": "#62b8de",
    "pooled": "#8a63b8",
}
_FALLBACK_COLORS = (
    "#2a9d78",
    "#c9508b",
    "#8c6d31",
    "#a3a81c",
    "#d1453b",
    "#35508f",
    "#45b5b0",
    "#e0a0b8",
)
_METRIC_LABELS = {
    "r2": "R²",
    "brier": "Brier score",
    "bias": "bias",
    "pinball": "pinball loss",
    "pr_auc": "PR-AUC",
    "relative_rmse": "RMSE relative to naive",
    "rmse_swapped": "RMSE, inputs swapped",
    "acc_swapped": "ACC, inputs swapped",
    "median_ae": "median absolute error",
}
_MISSING_VALUE_TEXT = "\N{EN DASH}"


@cache
def get_template_environment(*packages: str) -> Environment:
    """Return an environment that loads from `templates/` in `packages` and in skerry.report.

    A page extends `shell.html` and fills its blocks `title` and `body`. `parts.html` has macros.
    """
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, "skerry.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_number,
        "percent": format_percent,
        "signed": format_signed_percent,
        "gain": format_gain,
        "plural": format_count,
        "listing": format_list,
        "metric": format_metric_name,
    }
    return environment


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """Return a color for each of `names`. A standard setting has the same one on every page."""
    names = list(names)
    others = [name for name in names if name not in _SETTING_COLORS]
    return {
        name: _SETTING_COLORS.get(name)
        or _FALLBACK_COLORS[others.index(name) % len(_FALLBACK_COLORS)]
        for name in names
    }


def format_number(value: float | None) -> str:
    """Format `value` with four significant digits or, from 1,000 to 1e12, as an integer."""
    if value is None or not math.isfinite(value):
        return _MISSING_VALUE_TEXT
    return _use_unicode_minus(f"{value:,.0f}" if 999.95 <= abs(value) < 1e12 else f"{value:#.4g}")


def format_percent(fraction: float | None, digits: int = 1, sign: str = "") -> str:
    if fraction is None or not math.isfinite(fraction):
        return _MISSING_VALUE_TEXT
    return _use_unicode_minus(
        format(fraction, f"{sign},.{digits}%" if abs(fraction) < 1e4 else f"{sign}.0e")
    )


def format_signed_percent(fraction: float | None) -> str:
    return format_percent(fraction, sign="+")


def format_gain(gain: float | None) -> str:
    """Format a relative error reduction, which has no lower limit."""
    if gain is not None and gain < -1:
        return f"< {format_percent(-1, 0)}"
    return format_signed_percent(gain)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_metric_name(name: str) -> str:
    """Return the display label of metric `name`, such as "RMSE" or "Brier score"."""
    return _METRIC_LABELS.get(name) or (name.upper() if len(name) <= 4 else name)


def _use_unicode_minus(text: str) -> str:
    return text.replace("-", "\N{MINUS SIGN}")
