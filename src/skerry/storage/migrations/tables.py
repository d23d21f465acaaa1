"""Converting the regress and classify dicts that release 0.1.0 stored into records."""

from collections.abc import Mapping
from typing import Any

from skerry.storage.records import Record, create_record

type _StoredDict = Mapping[str, Any]


def migrate_statistics(survey: _StoredDict, job: _StoredDict) -> Record:
    """Return the statistics without training sums, which a finished run no longer keeps."""
    split = {"method": survey.get("split"), "boundaries": survey.get("cuts", ())}
    values = {
        "split": create_record("tables.split", split),
        "notes": survey["notes"],
        "classes": survey["classes"],
        "thresholds": survey.get("thresholds", ()),
        "id_columns": survey.get("serials", ()),
    }
    return create_record("tables.statistics", values)


def migrate_preprocessor(plan: _StoredDict, job: _StoredDict) -> Record:
    values = {
        "statistics": migrate_statistics(plan, job),
        "fold": plan["fold"],
        "required_columns": plan["everywhere"],
        "columns": [_migrate_column_encoding(column) for column in plan["columns"]],
        "target_centers": plan["centre"],
        "target_scales": plan["unit"],
        "has_declared_scales": plan.get("declared", False),
    }
    return create_record("tables.preprocessor", values)


def migrate_report_data(evidence: _StoredDict, job: _StoredDict) -> Record:
    values = {
        "notes": evidence["notes"],
        "samples": [
            create_record("tables.prediction_sample", sample) for sample in evidence["sample"]
        ],
        "confusion_matrix": evidence.get("confusion"),
    }
    return create_record("tables.report_data", values)


def _migrate_column_encoding(column: _StoredDict) -> Record:
    values = {"name": column["name"], "source": column["source"]}
    if column["kind"] == "category":
        return create_record("tables.category_encoding", values | {"hashes": column["keys"]})
    if column["kind"] == "direction":
        return create_record("tables.direction_encoding", values)
    values |= {
        "center": column["centre"],
        "scale": column["spread"],
        "has_missing_indicator": column["gaps"],
    }
    return create_record("tables.numeric_encoding", values)
