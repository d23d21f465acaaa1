"""Hub startup: its certificate, database, admin profile and listening socket."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from skerry.client.profile import Invite, Profile
from skerry.errors import SkerryError
from skerry.federation.secure_aggregation import derive_public_key
from skerry.hub import identity
from skerry.hub.api import create_hub_app
from skerry.hub.auth import HubContext
from skerry.hub.certificate_validation import prepare_certificate
from skerry.hub.database import HUB_ACTOR, HubDatabase, build_sqlite_url
from skerry.hub.engine import parse_url
from skerry.hub.model_service import HubModelService
from skerry.hub.saved_settings import SETTINGS_FILE, load_settings, save_settings
from skerry.hub.scheduler import Scheduler
from skerry.hub.server_config import HubSettings
from skerry.hub.task_queue import TaskQueue
from skerry.protocol.messages import InviteRequest, JoinRequest, compute_digest
from skerry.serving import web
from skerry.serving.certificates import ServerCertificate
from skerry.serving.http_server import HttpServer
from skerry.storage.state_directory import lock_state_directory

log = logging.getLogger(__name__)

ADMIN_NAME = "admin"


class HubServer(HttpServer):
    def __init__(
        self, hub: HubContext, listener: socket.socket, certificate: ServerCertificate
    ) -> None:
        super().__init__(create_hub_app(hub), certificate, hub.models.limits.max_connections)
        self.hub, self.port, self._listener = hub, listener.getsockname()[1], listener

    def serve_forever(self) -> None:
        self.hub.scheduler.start_open_runs()
        log.info("The hub is at %s", self.hub.url)
        self.run([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.hub.task_queue.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # Idle peers would never acknowledge a TLS shutdown.
        await super().shutdown(sockets)


@contextmanager
def open_hub_server(
    directory: Path, settings: HubSettings, new_authority: bool = False
) -> Iterator[HubServer]:
    """Lock `directory` and yield a hub server that is ready to serve.

    Fields that are unset in `settings` come from the last start. All state is saved as it changes,
    so a stop is equivalent to a crash.
    """
    with lock_state_directory(directory), ExitStack() as cleanup:
        try:
            server = _create_server(
                directory, load_settings(directory, settings), new_authority, cleanup
            )
        except OSError as error:
            raise SkerryError(
                f"Cannot use {error.filename or directory}: {error.strerror}."
            ) from None
        yield server


def _create_server(
    directory: Path, settings: HubSettings, new_authority: bool, cleanup: ExitStack
) -> HubServer:
    admin = _read_admin_profile(directory)
    database_url = parse_url(settings.database or build_sqlite_url(directory))
    summary = identity.inspect_database(database_url)
    identity.verify_database(directory, database_url, summary, admin, allow_new=new_authority)
    has_members = summary.has_members and not new_authority

    listener = cleanup.enter_context(web.create_listener(settings.host, settings.port))
    url = settings.build_url(port := listener.getsockname()[1])
    if admin and has_members and admin.url != url:
        _check_url_change(directory, settings, admin.url, url)
    pinned_authority = summary.authority
    if pinned_authority is None and admin:
        pinned_authority = admin.authority
    if has_members and pinned_authority is None and not settings.certificate:
        _check_missing_key(directory, settings)
    certificate, authority = prepare_certificate(
        directory, settings, url, pinned_authority, has_members
    )

    database, task_queue = HubDatabase(database_url), TaskQueue()
    cleanup.callback(database.engine.dispose)
    database.save_identity(identity.ensure_hub_id(directory), authority)
    save_settings(directory, settings.replace(port=port))
    scheduler = Scheduler(directory, database, task_queue)
    hub = HubContext(
        url,
        authority,
        database,
        task_queue,
        scheduler,
        HubModelService(database, scheduler, settings),
    )
    cleanup.callback(hub.models.sharing.save)
    cleanup.callback(task_queue.close)
    _ensure_admin_profile(directory, hub, admin)
    return HubServer(hub, listener, certificate)


def _check_url_change(directory: Path, settings: HubSettings, old_url: str, url: str) -> None:
    """Reject a changed URL that may be due to an omitted flag, if no settings are saved."""
    is_explicit = settings.url or (
        "port" in settings.model_fields_set and urlsplit(old_url).hostname == urlsplit(url).hostname
    )
    if not is_explicit and not (directory / SETTINGS_FILE).exists():
        raise SkerryError(
            f"The members of {directory} connect to {old_url}, but the hub would be at {url}. "
            "Give the --host, --port and --url that it had, or the new address as --url."
        )
    log.warning("The hub's address was %s, and existing members still connect to that", old_url)


def _check_missing_key(directory: Path, settings: HubSettings) -> None:
    """Reject a new directory whose database has members, but no hub id or authority."""
    if settings.database and not (directory / "ca.key").exists():
        raise SkerryError(
            f"The database has members, but {directory} has no ca.key. Give that hub's directory "
            "or --certificate, or add --new-authority and invite every member again."
        )


def _read_admin_profile(directory: Path) -> Profile | None:
    profile = Profile.load(directory) if Profile.get_path(directory).exists() else None
    if profile and profile.name != ADMIN_NAME:
        raise SkerryError(
            f"{directory} holds the profile of {profile.name}. Give the hub its own directory."
        )
    return profile


def _ensure_admin_profile(directory: Path, hub: HubContext, profile: Profile | None) -> None:
    """Save the admin's profile, with a new credential if `profile` is missing or invalid.

    Access to the hub's `directory` therefore grants the admin role.
    """
    if not profile or not hub.database.find_member_by_token(profile.token):
        hub.database.revoke_member(HUB_ACTOR, ADMIN_NAME)
        token = hub.database.create_invite(HUB_ACTOR, InviteRequest(name=ADMIN_NAME, role="admin"))
        profile = Profile.from_invite(
            Invite(url=hub.url, authority="", name=ADMIN_NAME, role="admin", token=token)
        )
        hub.database.redeem_invite(
            token,
            JoinRequest(
                credential=compute_digest(profile.token), key=derive_public_key(profile.key)
            ),
        )
    profile.model_copy(update={"url": hub.url, "authority": hub.authority, "joined": True}).save(
        directory
    )
