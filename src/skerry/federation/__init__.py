"""Running steps on every owner's data, and aggregating the replies."""

from skerry.federation.base import Federation, Method
from skerry.federation.progress import ProgressCallback, ProgressEvent
from skerry.federation.round_state import LoggedRoundState, RoundState
from skerry.federation.runtime import InProcessFederation, OwnerContext, OwnerRuntime
from skerry.federation.steps import Step, batched_step, create_rng, get_step, step
from skerry.federation.traffic import TrafficSummary
from skerry.federation.transport import ReplySum, StepCall, Transport
from skerry.storage.checkpoints import CheckpointStore

__all__ = [
    "CheckpointStore",
    "Federation",
    "InProcessFederation",
    "LoggedRoundState",
    "Method",
    "OwnerContext",
    "OwnerRuntime",
    "ProgressCallback",
    "ProgressEvent",
    "ReplySum",
    "RoundState",
    "Step",
    "StepCall",
    "TrafficSummary",
    "Transport",
    "batched_step",
    "create_rng",
    "get_step",
    "step",
]
