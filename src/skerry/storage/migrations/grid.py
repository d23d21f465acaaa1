"""Converting the grid task's dicts that release 0.1.0 stored into records."""

from collections.abc import Mapping
from typing import Any

from skerry.storage.migrations.series import migrate_time_split
from skerry.storage.records import Record, create_record

type _StoredDict = Mapping[str, Any]

_STATISTICS_FIELD_KEYS = {
    "notes": "notes",
    "swap_fraction": "swap",
    "monitored_lead": "skill lead",
    "owner_counts": "cover",
    "has_seasons": "seasons",
    "origin_stride": "stride",
}


def migrate_statistics(survey: _StoredDict, job: _StoredDict) -> Record:
    # An author's redacted copy lacks some keys.
    values = {field: survey[key] for field, key in _STATISTICS_FIELD_KEYS.items() if key in survey}
    return create_record("grid.statistics", {"split": migrate_time_split(survey), **values})


def migrate_preprocessor(plan: _StoredDict, job: _StoredDict) -> Record:
    static_means, static_stds = plan["statics"]
    normalization = {
        "channel_means": plan["centre"],
        "channel_stds": plan["spread"],
        "static_means": static_means,
        "static_stds": static_stds,
        "cell_means": plan["normal"],
    }
    values = {
        "statistics": migrate_statistics(plan, job),
        "normalization": create_record("grid.normalization", normalization),
        "training_mask": plan["held"],
        "tendency_scales": plan["change"],
    }
    return create_record("grid.preprocessor", values)


def migrate_report_data(evidence: _StoredDict, job: _StoredDict) -> Record:
    values = {
        "notes": evidence["notes"],
        "climatology_description": evidence["climatology"],
        "scorecard_regions": evidence["scorecard"]["regions"],
        "scorecard_sums": evidence["scorecard"]["sums"],
    }
    return create_record("grid.report_data", values)


def migrate_maps(maps: _StoredDict) -> Record:
    values = {key: maps[key] for key in ("origin", "leads", "rows", "columns")}
    values |= {"predicted": maps["forecast"], "observed": maps["truth"]}
    return create_record("grid.forecast_maps", values)
