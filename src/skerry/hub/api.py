"""The hub's HTTP application."""

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Counter, ProcessCollector

from skerry.hub.auth import HubContext, RequestMonitorMiddleware
from skerry.hub.database import ConflictError, RunLimitError
from skerry.hub.routes import health, images, members, models, pages, reference, runs, tasks
from skerry.hub.sessions import SessionStore
from skerry.serving import web
from skerry.serving.determinism_check import NondeterministicModelError


def create_hub_app(hub: HubContext) -> FastAPI:
    app = web.create_base_app(
        "Skerry hub", {ConflictError: 409, NondeterministicModelError: 409, RunLimitError: 429}
    )
    app.state.model_service, app.state.sessions = hub.models, SessionStore(hub.database)
    app.state.hub, app.state.metrics = hub, CollectorRegistry()
    app.state.metrics.register(health.HubMetricsCollector(hub))
    ProcessCollector(registry=app.state.metrics)
    response_counter = Counter(
        "skerry_answers", "HTTP answers.", ["status"], registry=app.state.metrics
    )
    app.add_middleware(RequestMonitorMiddleware, response_counter=response_counter)
    web.add_prediction_routes(app)
    for route_module in tasks, runs, reference, images, members, models:
        app.include_router(route_module.router, prefix="/v1")
    app.include_router(health.router)
    app.include_router(pages.router)
    return app
