"""The messages of docs/protocol.md."""

import hashlib
import json
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema

from skerry.federation.fixed_point import RINGS_BY_DTYPE
from skerry.storage.serialization import JsonObject

PROTOCOL_VERSION = 2
MAX_MESSAGE_BYTES = 2**20
"""The size limit of any body that holds no arrays."""
MAX_ARRAY_BYTES = 2**32
"""The size limit of one step's arguments, and of one reply."""
MAX_OWNERS = 1000

MemberName = Annotated[str, Field(pattern=r"^\w([\w .&'-]{0,62}[\w.])?$")]
HttpsUrl = Annotated[str, Field(pattern=r"^https://[\w.:\[\]-]+(/[\w./-]*)?$")]
RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]
Hex256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
JobSettings = Annotated[JsonObject, GetPydanticSchema(lambda _, handler: handler(dict[str, Any]))]
"""A job's settings as JSON. Their values are validated by `parse_remote_job`, not here."""
Role = Literal["admin", "owner", "analyst", "outsider"]
MembershipStatus = Literal["invited", "joined", "revoked"]
RunStatus = Literal[
    "checking", "approving", "queued", "running", "paused", "done", "failed", "cancelled"
]
TERMINAL_STATUSES = ("done", "failed", "cancelled")


def compute_digest(*parts: Any) -> str:
    """Return the hexadecimal SHA-256 of `parts` as JSON."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def sanitize_text(text: str) -> str:
    """Replace the control characters in untrusted `text`, which a terminal would interpret."""
    return "".join(char if char.isprintable() else " " for char in text)


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def to_framed_bytes(self) -> bytes:
        """Return the JSON with a four-byte length prefix, for the start of a binary body."""
        text = self.model_dump_json().encode()
        return len(text).to_bytes(4, "little") + text


class InviteRequest(Message):
    name: MemberName
    role: Role = "owner"
    hours: Annotated[float, Field(gt=0, le=24 * 90)] = 72


class JoinRequest(Message):
    credential: Hex256
    """The digest of a token that the member made, and which the hub never stores."""
    key: Hex256
    """The member's public X25519 key."""


class Member(Message):
    name: str
    role: Role
    standing: MembershipStatus
    online: bool = False


class JobSubmission(Message):
    job: JobSettings


class JobProposal(Message):
    """The job, author and owner set that an owner approves."""

    author: MemberName
    author_generation: int = Field(default=1, exclude_if=lambda value: value == 1)
    """Counts the holders of that name, so that an approval does not pass to a later one."""
    job: JobSettings
    owners: Annotated[dict[MemberName, Hex256], Field(max_length=MAX_OWNERS)]
    """Each owner's public key."""

    @property
    def hash(self) -> str:
        return compute_digest(self.model_dump())


class NodeTask(Message):
    """The header of a request from a run to a node. The packed arguments follow it."""

    protocol: int = PROTOCOL_VERSION
    run: RunId
    kind: Literal["describe", "approve", "history", "ready", "sum", "each", "close"]
    call: str = ""
    step: str = ""
    owners: tuple[str, ...] = ()
    rows: int = 0
    """The total row count of all owners, once known. A node checks `max_share` against it."""

    @property
    def id(self) -> str:
        return compute_digest(self.model_dump())


_DimensionSize = Annotated[int, Field(ge=0, le=MAX_ARRAY_BYTES)]
_DtypeName = Annotated[str, Field(pattern=f"^({'|'.join(RINGS_BY_DTYPE)})$")]


class MaskedReplyHeader(Message):
    """The start of a masked reply."""

    layout: dict[
        str, tuple[_DtypeName, Annotated[tuple[_DimensionSize, ...], Field(max_length=16)]]
    ]


class TaskRejection(Message):
    reason: Annotated[str, Field(max_length=2000)]


class RunProgress(Message):
    """A run's status on the hub."""

    id: RunId
    author: str
    submitted: datetime
    owners: list[str]
    job: JobSettings
    status: RunStatus
    reason: str = ""
    """Why the run failed, paused or is blocked."""
    stage: str = ""
    """The current phase of the experiment, such as "federated"."""
    round: int = 0
    rounds: int = 0
    waiting_for: list[str] = []
    waited: float = 0
    """Seconds since the pending task was posted."""


class DriftCheck(Message):
    """One run of a reference job."""

    run: RunId
    time: datetime
    target: list[str]
    status: RunStatus
    reason: str
    findings: dict[str, str]
    """By owner. Empty until the check has run."""


class AuditEvent(Message):
    id: int
    time: datetime
    member: str
    action: str
    subject: str


class ErrorResponse(Message):
    detail: str
    code: Literal["too short"] | None = None
