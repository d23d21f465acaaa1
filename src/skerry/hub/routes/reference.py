"""The history of reference jobs."""

from fastapi import APIRouter

from skerry.hub.auth import HubDependency, InternalMember
from skerry.protocol.messages import DriftCheck

router = APIRouter(prefix="/reference", tags=["runs"])


@router.get("")
def list_drift_checks(member: InternalMember, hub: HubDependency) -> list[DriftCheck]:
    """List the latest 1,000 runs of the reference jobs that the member participates in."""
    return hub.scheduler.list_drift_checks(member)
