"""Converting the forecast and impute dicts that release 0.1.0 stored into records."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from skerry.storage.records import Record, create_record

type _StoredDict = Mapping[str, Any]

_UNKNOWN_START_TICK = -(2**37)
_FORECAST_FIELD_KEYS = {
    "input_centers": "centre",
    "input_scales": "scale",
    "input_limits": "reach",
    "target_units": "unit",
    "is_nonnegative": "positive",
    "outlier_limits": "limits",
}
_IMPUTATION_FIELD_KEYS = {
    "variable_units": "unit",
    "precision_blocks": "ties",
    "is_nonnegative": "positive",
    "is_percentage": "percentage",
    "has_recurring_gaps": "part_time",
    "calendar_mask": "calendar",
}


def migrate_time_split(survey: _StoredDict) -> Record:
    values = {
        "frequency": survey["every"],
        "start": survey.get("first", _UNKNOWN_START_TICK),
        "train_end": survey["train"],
        "valid_start": survey["valid"],
        "test_start": survey["test"],
        "end": survey["end"],
        "notes": survey.get("notes", ()),
    }
    return create_record("datasets.time_split", values)


def migrate_statistics(survey: _StoredDict, job: _StoredDict) -> Record:
    values = {"split": migrate_time_split(survey), "notes": survey.get("notes", ())}
    return create_record("forecast.series_statistics", values)


def migrate_preprocessor(plan: _StoredDict, job: _StoredDict) -> Record:
    values = {"statistics": migrate_statistics(plan, job), "required_columns": plan["everywhere"]}
    if job.get("task") == "impute":
        values |= {field: plan[key] for field, key in _IMPUTATION_FIELD_KEYS.items()}
        return create_record("impute.preprocessor", values)
    values |= {field: plan[key] for field, key in _FORECAST_FIELD_KEYS.items()}
    # Only series networks read it, and a model of another kind may lack it.
    values["window_scaling"] = plan.get("levels", np.empty((2, 0)))
    values["is_per_target"] = bool(plan.get("apart"))
    return create_record("forecast.preprocessor", values)


def migrate_report_data(evidence: _StoredDict, job: _StoredDict) -> Record:
    values: dict[str, Any] = {
        "notes": evidence["notes"],
        "excerpts": [
            excerpt and create_record("forecast.excerpt", excerpt)
            for excerpt in evidence["excerpts"]
        ],
        "coverage": _migrate_coverage(evidence["coverage"]),
    }
    if job.get("task") == "impute":
        values["cell_counts"] = evidence["lengths"]["cells"]
        values["squared_errors"] = evidence["lengths"]["squares"]
        return create_record("impute.report_data", values)
    values["naive_methods"] = evidence["naive"]
    values["alerts"] = {
        setting: create_record("forecast.alert_counts", counts)
        for setting, counts in (evidence["alerts"] or {}).items()
    }
    return create_record("forecast.report_data", values)


def _migrate_coverage(coverage: _StoredDict) -> Record:
    values = {
        "bin_edges": coverage["edges"],
        "by_target": coverage["targets"],
        "by_column": coverage["columns"],
        "split_times": coverage.get("cuts"),
    }
    return create_record("forecast.data_coverage", values)
