"""The web pages. Each shows what the API would give the same member."""

import io
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from skerry.config import Job
from skerry.errors import SkerryError, collect_notes
from skerry.hub.auth import HubContext, HubDependency
from skerry.hub.author_view import redact_run_result
from skerry.hub.database import ConflictError
from skerry.hub.model_service import Caller
from skerry.hub.registry import create_model_not_found_error
from skerry.hub.routes import members, runs
from skerry.hub.run_results import RunResultLostError, read_run_result
from skerry.hub.sessions import SESSION_TTL_SECONDS, Session
from skerry.hub.web_middleware import (
    SESSION_COOKIE_NAME,
    AuthorizedSession,
    FormFields,
    PageRoute,
    VerifiedForm,
    list_visible_sections,
    render_page_response,
)
from skerry.pipeline.csv_export import write_csv
from skerry.pipeline.progress import describe_phase
from skerry.pipeline.run import Run
from skerry.protocol.jobs import parse_remote_job
from skerry.protocol.messages import TERMINAL_STATUSES, RunId, RunProgress
from skerry.protocol.models import ModelName, ModelSchema, build_usage_table
from skerry.serving.codecs import CSV_MEDIA_TYPE
from skerry.storage.serialization import JsonObject
from skerry.tasks import get_task_capabilities

_MAX_TABLE_ROWS = 200
_MAX_LIVE_CHARTS = 4

router = APIRouter(include_in_schema=False, route_class=PageRoute)


@router.get("/")
async def redirect_to_first_section(session: AuthorizedSession) -> Response:
    return RedirectResponse(f"/{list_visible_sections(session)[0]}", 303)


@router.get("/signin")
def show_signin_form(request: Request) -> Response:
    return render_page_response(request, "signin", failed=False)


@router.post("/signin")
def create_session(request: Request, fields: FormFields) -> Response:
    if not (cookie := request.app.state.sessions.create_session(fields.get("code", ""))):
        return render_page_response(request, "signin", 403, failed=True)
    response = RedirectResponse("/", 303)
    response.set_cookie(
        SESSION_COOKIE_NAME, cookie, SESSION_TTL_SECONDS, secure=True, httponly=True, samesite="lax"
    )
    return response


@router.post("/signout")
def delete_session(request: Request, _: VerifiedForm) -> Response:
    request.app.state.sessions.delete_session(request.cookies[SESSION_COOKIE_NAME])
    response = RedirectResponse("/signin", 303)
    response.delete_cookie(SESSION_COOKIE_NAME, secure=True)
    return response


@router.get("/nodes")
def show_nodes(request: Request, session: AuthorizedSession, hub: HubDependency) -> Response:
    poll_times = dict(hub.task_queue.last_poll_times)
    idle_seconds = {name: monotonic() - poll_time for name, poll_time in poll_times.items()}
    active = [
        run for run in runs.list_runs(session.member, hub) if run.status not in TERMINAL_STATUSES
    ]
    all_members = members.list_members(session.member, hub)
    return render_page_response(
        request, "nodes", members=all_members, idle_seconds=idle_seconds, active=active
    )


@router.get("/runs")
def show_runs(request: Request, session: AuthorizedSession, hub: HubDependency) -> Response:
    visible_runs = runs.list_runs(session.member, hub)
    live = any(run.status in ("approving", "queued", "running") for run in visible_runs)
    return render_page_response(
        request, "runs", runs=visible_runs, live=live, default_model=Job().model
    )


@router.get("/runs/{run}")
def show_run(
    request: Request, session: AuthorizedSession, hub: HubDependency, run: RunId
) -> Response:
    progress = runs.get_run(session.member, hub, run)
    versions = hub.models.list_visible_versions(session.member)
    version = next((version for version in versions if version.run == run), None)
    try:
        charts = _build_loss_charts(hub, progress)
    except RunResultLostError as error:
        charts, progress = {}, progress.model_copy(update={"reason": str(error)})
    return render_page_response(
        request,
        "run",
        run=progress,
        live=progress.status not in TERMINAL_STATUSES,
        phase_label=describe_phase(progress.stage) if progress.stage else "",
        charts=charts,
        version=version,
        settings=_format_changed_settings(progress.job),
    )


@router.get("/runs/{run}/report")
def show_report(session: AuthorizedSession, hub: HubDependency, run: RunId) -> Response:
    if (row := runs.get_visible_run(session.member, hub, run)).status != "done":
        raise ConflictError(f"Run {run} is {row.status}, so it has no report.")
    return HTMLResponse(
        _render_report(
            parse_remote_job(row.job).model_dump_json(), hub.scheduler.get_result_path(run)
        )
    )


@router.get("/reference")
def show_drift_checks(request: Request, session: AuthorizedSession, hub: HubDependency) -> Response:
    return render_page_response(
        request, "reference", checks=hub.scheduler.list_drift_checks(session.member)
    )


@router.get("/models")
def show_models(request: Request, session: AuthorizedSession, hub: HubDependency) -> Response:
    return render_page_response(
        request, "models", versions=hub.models.list_visible_versions(session.member)
    )


@router.get("/models/{name}")
def show_model(
    request: Request, session: AuthorizedSession, hub: HubDependency, name: ModelName
) -> Response:
    return _render_model_page(request, session, hub, name)


@router.post("/models/{name}/try")
async def predict_from_form(
    request: Request,
    session: AuthorizedSession,
    hub: HubDependency,
    name: ModelName,
    form: VerifiedForm,
) -> Response:
    service, rows = hub.models, form.get("rows", "")

    def render_predictions() -> Response:
        try:
            with (
                collect_notes() as notes,
                service.track_call(Caller(session.member), name, None) as call,
            ):
                frame, call.row_count = call.model.predict_from_body(
                    rows.encode(), CSV_MEDIA_TYPE, None, service.limits
                )
        except SkerryError as error:
            return _render_model_page(
                request, session, hub, name, 422, rows=rows, notes=notes, problem=str(error)
            )
        displayed = frame.drop("owner", "model").head(_MAX_TABLE_ROWS)
        return _render_model_page(
            request,
            session,
            hub,
            name,
            rows=rows,
            notes=notes,
            predictions=displayed,
            row_count=frame.height,
        )

    with service.rate_limiter.acquire_slot(session.member.id):
        return await service.run_in_thread(len(rows), render_predictions)


@router.post("/models/{name}/change")
def change_current_version(
    session: AuthorizedSession, hub: HubDependency, name: ModelName, form: VerifiedForm
) -> Response:
    registry, member = hub.models.registry, session.member
    match form.get("action", "").split():
        case ["rollback"]:
            registry.roll_back_promotion(member, name)
        case ["promote", version] if version.isdecimal() and len(version) < 9:
            registry.promote_version(member, name, int(version))
        case _:
            raise HTTPException(400, "That form asks for nothing known.")
    return RedirectResponse(f"/models/{name}", 303)


@router.get("/usage")
def show_usage(request: Request, session: AuthorizedSession, hub: HubDependency) -> Response:
    return render_page_response(
        request, "usage", records=hub.models.sharing.list_usage(session.member)
    )


@router.get("/usage.csv")
def download_usage(session: AuthorizedSession, hub: HubDependency) -> Response:
    write_csv(
        build_usage_table(hub.models.sharing.list_usage(session.member)), buffer := io.BytesIO()
    )
    return Response(buffer.getvalue(), 200, {"Content-Disposition": "attachment"}, CSV_MEDIA_TYPE)


@router.get("/competitions")
def show_competitions(request: Request, session: AuthorizedSession, hub: HubDependency) -> Response:
    return render_page_response(
        request,
        "competitions",
        competitions=hub.models.competitions.list_competitions(session.member),
    )


@router.get("/audit")
def show_audit_log(
    request: Request,
    _: AuthorizedSession,
    hub: HubDependency,
    before: Annotated[int, Query(ge=1, lt=2**31)] = 2**31 - 1,
) -> Response:
    return render_page_response(
        request,
        "audit",
        events=hub.database.list_events_before(before, _MAX_TABLE_ROWS),
        page_size=_MAX_TABLE_ROWS,
    )


def _render_model_page(
    request: Request,
    session: Session,
    hub: HubContext,
    name: str,
    status: int = 200,
    **form_state: Any,
) -> Response:
    service, member = hub.models, session.member
    if not (
        versions := [
            version for version in service.list_visible_versions(member) if version.name == name
        ]
    ):
        raise create_model_not_found_error(name)
    entry, schema, outcome_error = service.registry.get_entry(name), None, ""
    if any(version.current and version.condition == "ready" for version in versions):
        try:
            schema = service.get_model(Caller(member), name, None).schema
        except RunResultLostError as error:
            # The rest of the page has the buttons that promote another version.
            outcome_error = str(error)
    shares = [
        (hub.database.format_member(member_id), row, entry.list_pending_owners(row.agreed))
        for (model, member_id), row in sorted(service.sharing.shares.items())
        if model == name and row.agreed and (entry.is_managed_by(member) or member_id == member.id)
    ]
    context: dict[str, Any] = {
        "rows": None,
        "problem": "",
        "notes": (),
        "predictions": None,
        "row_count": 0,
    }
    context |= form_state
    if schema and context["rows"] is None:
        context["rows"] = _format_csv_header(schema)
    context["outcome_error"] = outcome_error
    is_manager = entry.is_managed_by(member)
    context |= {
        "versions": versions[::-1],
        "schema": schema,
        "shares": shares,
        "is_manager": is_manager,
    }
    return render_page_response(request, "model", status, model=name, url=hub.url, **context)


def _format_csv_header(schema: ModelSchema) -> str:
    job = parse_remote_job(schema.job)
    is_timed = get_task_capabilities(job).is_series or job.calendar or job.event
    time_columns = (job.time or ["time"]) if is_timed else ()
    return ",".join(map(_quote_csv_field, [*time_columns, *schema.columns])) + "\n"


def _quote_csv_field(title: str) -> str:
    return '"{}"'.format(title.replace('"', '""')) if {*title} & {*',"'} else title


def _format_changed_settings(settings: JsonObject) -> dict[str, str]:
    """Return the `settings` that differ from their defaults as text, without `code`."""
    defaults = Job().model_dump(mode="json")
    return {
        name: ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in settings.items()
        if value != defaults.get(name) and name != "code"
    }


def _build_loss_charts(hub: HubContext, progress: RunProgress) -> dict[str, Any]:
    if progress.status == "done":
        path, job = hub.scheduler.get_result_path(progress.id), parse_remote_job(progress.job)
        losses = read_run_result(path, job).run_result.loss_curves.get("federated")
        curves = {"federated": dict(enumerate(losses, 1))} if losses else {}
    else:
        # The run's thread updates these dicts, so they are copied before iterating.
        live_curves = hub.scheduler.loss_curves.get(progress.id)
        latest = list(live_curves.by_method.items())[-_MAX_LIVE_CHARTS:] if live_curves else []
        curves = {method: dict(curve) for method, curve in latest if curve}
    return {title: _build_loss_chart(tuple(curve.items())) for title, curve in curves.items()}


@lru_cache(32)
def _build_loss_chart(curve: tuple[tuple[int, float], ...]) -> Any:
    from skerry.report import charts

    rounds, losses = map(np.array, zip(*curve, strict=True))
    return charts.render_line_chart(rounds, {"federated": losses}, "Validation loss by round")


@lru_cache(8)
def _render_report(job_json: str, path: Path) -> str:
    from skerry.report.page import render_report

    job = Job.model_validate_json(job_json)
    experiment = redact_run_result(read_run_result(path, job))
    return render_report(Run.from_results(job, experiment, {}).findings)
