"""Health check and Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from skerry.hub.auth import HubContext, HubDependency, InternalMember
from skerry.protocol.messages import RunStatus

router = APIRouter(tags=["health"])


@router.get("/health")
def get_health(hub: HubDependency) -> dict[str, str]:
    """Check that the hub and its database respond. No credential is required."""
    hub.database.list_events(limit=1)
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(_: InternalMember, request: Request) -> PlainTextResponse:
    """Return Prometheus metrics. They contain no member or model names."""
    text = generate_latest(request.app.state.metrics)
    return PlainTextResponse(text, media_type=CONTENT_TYPE_LATEST)


class HubMetricsCollector(Collector):
    def __init__(self, hub: HubContext) -> None:
        self._hub = hub

    def collect(self) -> Iterator[GaugeMetricFamily]:
        counts = Counter(row.status for row in self._hub.database.list_runs())
        run_gauge = GaugeMetricFamily("skerry_runs", "Runs by status.", labels=["status"])
        for status in get_args(RunStatus):
            run_gauge.add_metric([status], counts[status])
        yield run_gauge
        online_count = sum(
            self._hub.task_queue.is_online(member.name)
            for member in self._hub.database.list_members()
        )
        yield GaugeMetricFamily(
            "skerry_nodes_online", "Nodes that asked for work lately.", online_count
        )
