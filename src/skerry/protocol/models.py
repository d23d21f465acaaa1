"""The messages about served models."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

import polars as pl
from pydantic import Field

from skerry.config import Job
from skerry.config.deployment import MODEL_NAME_PATTERN
from skerry.config.problem import UtcDatetime
from skerry.data import names
from skerry.errors import shorten_text
from skerry.protocol.messages import Message, RunStatus, sanitize_text
from skerry.storage.serialization import JsonObject

ARROW_MEDIA_TYPE = "application/vnd.apache.arrow.stream"
NOTES_HEADER = "Skerry-Notes"
_MAX_NOTES_HEADER_BYTES = 3000  # Proxies commonly allow 4 KiB for all response headers.
_MAX_HEADER_NOTE_LENGTH = 1000

ModelName = Annotated[str, Field(pattern=MODEL_NAME_PATTERN)]
VersionNumber = Annotated[int, Field(ge=1, lt=2**31)]
Month = Annotated[str, Field(pattern=r"^[0-9]{4}-(0[1-9]|1[0-2])$")]
VersionStatus = Literal["ready", "held", "offline", "retired"]


def get_model_name(job: Job) -> str:
    """Return `job.name`, or a default from the target and task, such as pm25-forecast."""
    target = re.sub(
        r"[^a-z0-9]", "", names.compute_name_key(names.strip_bracketed_text(job.target[0]))
    )[:40]
    return job.name or f"{target or 'model'}-{job.task}"


def encode_notes_header(notes: Sequence[str]) -> dict[str, str]:
    """Return a header with `notes` as a JSON array. Those that do not fit are only counted."""
    included: list[str] = []
    for note in notes:
        note = shorten_text(note, _MAX_HEADER_NOTE_LENGTH)
        if len(json.dumps([*included, note])) > _MAX_NOTES_HEADER_BYTES:
            omitted_count = len(notes) - len(included)
            included.append(f"Notes omitted: {omitted_count}. A JSON response has all of them.")
            break
        included.append(note)
    return {NOTES_HEADER: json.dumps(included)} if included else {}


def decode_notes_header(headers: Mapping[str, str]) -> list[str]:
    return [sanitize_text(str(note)) for note in json.loads(headers.get(NOTES_HEADER, "[]"))]


class ModelSchema(Message):
    """The input columns and settings that a client needs to call a model."""

    name: str
    version: int
    job: JsonObject
    """The job's task and reader settings."""
    columns: dict[str, str]
    """Each column's type: number, direction, text or, on a grid, field."""
    required: list[str]
    classes: list[str]
    usual: dict[str, tuple[float, float]]
    """A typical and a high value over all owners, to distinguish 999 from a missing-value code."""
    personal: list[str]
    """The owners that have a personal model on this server. Empty on a hub."""
    owners: list[str] = Field(default=[])
    """The owners of the run, whose files a client recognizes by name. Empty for a share."""
    training_end: tuple[UtcDatetime, UtcDatetime] | None = None
    """Bounds on the last time that the model was trained on, widened to whole months."""


class ModelVersion(Message):
    """A finished run in the model registry. Share recipients see no authorship or scores."""

    name: str
    version: int
    condition: VersionStatus
    current: bool
    """Whether this is the default for requests that specify no version."""
    task: str
    target: list[str]
    finished: datetime
    reason: str = ""
    run: str = ""
    model: str = ""
    author: str = ""
    owners: list[str] = Field(default=[])
    metric: str = ""
    scores: dict[str, float] = Field(default={})
    """By setting, the mean over owners. Several targets give a geometric mean relative to naive."""

    @property
    def score(self) -> float | None:
        return get_served_score(self.scores)


def get_served_score(scores: dict[str, float]) -> float | None:
    """Return the score of the model that the hub serves, which has no personal parameters."""
    return scores.get("shared", scores.get("federated"))


class ShareRequest(Message):
    quota: Annotated[int, Field(ge=1, lt=2**31)]
    """Calls in a calendar month, in UTC."""
    price: Annotated[Decimal, Field(ge=0, max_digits=15, decimal_places=6)] = Decimal(0)
    """The price per call."""


class ConsentStatus(Message):
    waiting_for: list[str]
    """The owners whose consent is pending."""


class TokenResponse(Message):
    token: str


class UsageRecord(Message):
    month: str
    model: str
    member: str
    calls: int
    rows: int
    price: Decimal
    amount: Decimal


def build_usage_table(records: list[UsageRecord]) -> pl.DataFrame:
    schema = dict.fromkeys(UsageRecord.model_fields, pl.String) | {
        "calls": pl.Int64,
        "rows": pl.Int64,
    }
    return pl.DataFrame([record.model_dump(mode="json") for record in records], schema)


class CompetitionRules(Message):
    daily: Annotated[int, Field(ge=1, le=1000)] = 5
    """Entries that one member may submit in 24 hours."""


class CompetitionEntry(Message):
    run: str
    author: str
    submitted: datetime
    model: str
    status: RunStatus
    score: float | None = None


class Competition(Message):
    name: str
    daily: int
    waiting_for: list[str]
    task: JsonObject
    """The task settings that apply to every entry."""
    columns: dict[str, str]
    metric: str
    baseline: float | None
    """The score of the owners' own model."""
    entries: list[CompetitionEntry]
    """Sorted by score, best first."""
