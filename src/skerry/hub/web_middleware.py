"""Session authentication, CSRF protection and security headers for the web pages."""

import secrets
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from skerry.hub.database import ConflictError
from skerry.hub.sessions import Session
from skerry.report.templating import get_template_environment
from skerry.serving.connection_limit import assign_connection

SESSION_COOKIE_NAME = "__Host-skerry"
SECURITY_HEADERS = {
    # No page has a script, so none may run.
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; "
        "frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_ALL_ROLES = ("admin", "owner", "analyst", "outsider")
ROLES_BY_SECTION = {
    "runs": _ALL_ROLES[:3],
    "nodes": _ALL_ROLES[:3],
    "reference": _ALL_ROLES[:3],
    "models": _ALL_ROLES,
    "usage": _ALL_ROLES,
    "competitions": _ALL_ROLES,
    "audit": _ALL_ROLES[:1],
}


def list_visible_sections(session: Session | None) -> list[str]:
    return [
        name for name, roles in ROLES_BY_SECTION.items() if session and session.member.role in roles
    ]


def render_page_response(
    request: Request, template_name: str, status: int = 200, **context: Any
) -> HTMLResponse:
    session = _get_session(request)
    html = (
        get_template_environment("skerry.hub")
        .get_template(f"hub/{template_name}.html")
        .render(
            context,
            session=session,
            sections=list_visible_sections(session),
            current_section=_get_section(request),
            format_timestamp=_format_timestamp,
        )
    )
    return HTMLResponse(html, status)


class PageRoute(APIRoute):
    """Renders errors as HTML pages, and adds SECURITY_HEADERS to every response."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                response = await handler(request)
            except RequestValidationError:
                response = render_page_response(
                    request, "problem", 404, reason="There is no such page."
                )
            except ConflictError as error:
                response = render_page_response(request, "problem", 409, reason=str(error))
            except HTTPException as error:
                response = render_page_response(
                    request, "problem", error.status_code, reason=error.detail
                )
                response.headers.update(error.headers or {})
                if error.status_code == 401:
                    response = RedirectResponse("/signin", 303)
            response.headers.update(SECURITY_HEADERS)
            return response

        return handle_request


def _get_session(request: Request) -> Session | None:
    return request.app.state.sessions.find_session(request.cookies.get(SESSION_COOKIE_NAME, ""))


def _get_section(request: Request) -> str:
    return request.scope["path"].split("/")[1].removesuffix(".csv")


def _format_timestamp(timestamp: datetime | float) -> str:
    timestamp = (
        timestamp if isinstance(timestamp, datetime) else datetime.fromtimestamp(timestamp, UTC)
    )
    return f"{timestamp:%Y-%m-%d %H:%M} UTC"


async def _authorize_session(request: Request) -> Session:
    if not (session := _get_session(request)):
        raise HTTPException(401)
    assign_connection(request, session.member.id)
    if session.member.role not in ROLES_BY_SECTION.get(_get_section(request), _ALL_ROLES):
        raise HTTPException(403, f"This page is not for an {session.member.role}.")
    return session


async def _parse_form_fields(request: Request) -> dict[str, str]:
    fetch_site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    allowed_origins = (request.app.state.hub.url, f"https://{request.headers.get('host')}")
    if fetch_site not in (None, "same-origin", "none") or origin not in (None, *allowed_origins):
        raise HTTPException(403, "That form came from another site, so nothing was done.")
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


AuthorizedSession = Annotated[Session, Depends(_authorize_session)]
FormFields = Annotated[dict[str, str], Depends(_parse_form_fields)]


async def _verify_csrf_token(session: AuthorizedSession, fields: FormFields) -> dict[str, str]:
    if not secrets.compare_digest(fields.get("proof", "").encode(), session.csrf_token.encode()):
        raise HTTPException(403, "That form is not from this session. Load its page again.")
    return fields


VerifiedForm = Annotated[dict[str, str], Depends(_verify_csrf_token)]
