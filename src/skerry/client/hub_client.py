"""The hub's client, used by nodes, the command line and the Python API."""

import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

import httpx

from skerry.client.connection import (
    RETRY_TIMEOUT_SECONDS,
    HubConnection,
    HubUnavailableError,
    RequestRejectedError,
)
from skerry.client.profile import Invite, Profile
from skerry.config import Job
from skerry.config.custom_model import REQUIREMENTS_FILENAME
from skerry.errors import SkerryError
from skerry.federation.secure_aggregation import derive_public_key
from skerry.protocol.jobs import parse_remote_job, serialize_job
from skerry.protocol.messages import (
    TERMINAL_STATUSES,
    AuditEvent,
    DriftCheck,
    Member,
    Role,
    RunProgress,
    compute_digest,
    sanitize_text,
)
from skerry.storage.serialization import unpack_state

if TYPE_CHECKING:
    from skerry.client.model_catalog import ModelCatalog
    from skerry.client.served_model import ServedModel
    from skerry.pipeline.run import Run


def join_hub(directory: Path, invite_text: str) -> Profile:
    """Redeem `invite_text`, and save the profile in `directory`. This is idempotent."""
    invite = Invite.from_string(invite_text)
    profile = Profile.from_invite(invite)
    if Profile.get_path(directory).exists():
        existing = Profile.load(directory)
        if (existing.authority or existing.url, existing.name) == (
            invite.authority or invite.url,
            invite.name,
        ):
            profile = existing.model_copy(update={"url": invite.url, "role": invite.role})
        elif existing.joined:
            raise SkerryError(
                f"{directory} already belongs to {existing.name} at {existing.url}. Use another."
            )
        if existing.joined and _is_credential_valid(profile):
            profile.save(directory)
            return profile
        if existing.joined:
            profile = Profile.from_invite(invite)
    # Saved first: if the response is lost, the same token can redeem the invite again.
    profile.save(directory)
    join_request = {
        "credential": compute_digest(profile.token),
        "key": derive_public_key(profile.key),
    }
    HubConnection(invite).send_with_retries("POST", "/join", json=join_request)
    profile = profile.model_copy(update={"joined": True})
    profile.save(directory)
    return profile


def _is_credential_valid(profile: Profile) -> bool:
    """Return False only if the hub rejects the credential with HTTP 401."""
    try:
        HubConnection(profile).send_request("GET", "/me")
    except RequestRejectedError as error:
        return error.status != 401
    except HubUnavailableError:
        pass
    return True


class Client:
    """A client for a hub, authenticated with the profile in the directory `folder`."""

    def __init__(self, folder: str | Path) -> None:
        directory, deadline = Path(folder), time.monotonic() + RETRY_TIMEOUT_SECONDS
        # A starting hub creates its directory shortly before it writes the admin's profile.
        while (directory / "runs").exists() and not Profile.get_path(directory).exists():
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        self._connection = HubConnection(Profile.load(directory))
        self._send_request, self.url = self._connection.send_with_retries, self._connection.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def invite(self, name: str, role: Role = "owner", hours: float = 72) -> str:
        """Return a single-use invite for `name` that expires after `hours`."""
        body = {"name": name, "role": role, "hours": hours}
        return Invite(**self._send_request("POST", "/invites", json=body).json()).to_string()

    def signin(self) -> str:
        """Return a sign-in code for the hub's web pages at `url`."""
        return self._send_request("POST", "/signin").json()["token"]

    def members(self) -> list[Member]:
        return [Member(**fields) for fields in self._send_request("GET", "/members").json()]

    def revoke(self, name: str) -> None:
        self._send_request("DELETE", f"/members/{quote(name, safe='')}")

    def audit(self) -> Iterator[AuditEvent]:
        after = 0
        while page := self._send_request("GET", "/audit", params={"after": after}).json():
            yield from (AuditEvent(**fields) for fields in page)
            after = page[-1]["id"]

    def submit(self, job: Job) -> str:
        """Submit `job` without its local paths, and return the run's id."""
        run, job = secrets.token_hex(6), job.request_inputs_of_paths()
        if job.has_custom_code:
            job = self._package_job(job)
        self._send_run_request(run, "PUT", json={"job": serialize_job(job, defaults=False)})
        return run

    def runs(self) -> list[RunProgress]:
        """Return the member's runs, newest first."""
        return [RunProgress(**fields) for fields in self._send_request("GET", "/runs").json()]

    def reference(self) -> list[DriftCheck]:
        """Return the runs of reference jobs with each owner's drift status, newest first."""
        return [DriftCheck(**fields) for fields in self._send_request("GET", "/reference").json()]

    def progress(self, run: str) -> RunProgress:
        return RunProgress(**self._send_run_request(run, "GET").json())

    def cancel(self, run: str) -> None:
        self._send_run_request(run, "POST", "/cancel")

    def resume(self, run: str) -> None:
        self._send_run_request(run, "POST", "/resume")

    def watch(self, run: str, show: Callable[[RunProgress], None] = lambda _: None) -> RunProgress:
        """Poll `run` until it ends or pauses, even across outages. `show` gets each status."""
        progress = self.progress(run)
        while True:
            show(progress)
            if progress.status in (*TERMINAL_STATUSES, "paused"):
                return progress
            time.sleep(0.25)
            try:
                progress = self.progress(run)
            except HubUnavailableError as error:
                progress = progress.model_copy(update={"reason": str(error)})

    def result(self, run: str) -> Run:
        """Wait for `run`, and return its mean scores, with its model if the member may have it."""
        from skerry.pipeline.run import Run

        progress = self.watch(run)
        if progress.status != "done":
            advice = f" To go on: skerry resume {run}" if progress.status == "paused" else ""
            raise SkerryError(
                sanitize_text(f"Run {run} is {progress.status}. {progress.reason}{advice}")
            )
        state = unpack_state(self._send_run_request(run, "GET", "/outcome").content)
        return Run.from_results(parse_remote_job(progress.job), state["experiment"], {})

    def _package_job(self, job: Job) -> Job:
        from skerry.models.custom import packaging
        from skerry.sandbox import images

        job = packaging.embed_model_code(job)
        # The requirements may not be installed locally, and the sandbox installs them.
        job = packaging.package_job(
            job.replace(sandbox=True) if REQUIREMENTS_FILENAME in job.code else job
        )
        packaging.close_cached_runners()
        if job.image_digest and images.get_archive_path(job.image_digest).exists():
            chunks = images.read_chunks(images.get_archive_path(job.image_digest))
            self._connection.send_request("PUT", f"/images/{job.image_digest}", content=chunks)
        return job

    def model(self, name: str, version: int | None = None, **reader_options: Any) -> ServedModel:
        """Return the served model `name`. `reader_options` override those of its job."""
        from skerry.client.served_model import ServedModel

        return ServedModel(self._connection, name, version, **reader_options)

    @property
    def models(self) -> ModelCatalog:
        from skerry.client.model_catalog import ModelCatalog

        return ModelCatalog(self._connection, self._package_job)

    def _send_run_request(
        self, run: str, method: str, action: str = "", **request: Any
    ) -> httpx.Response:
        return self._send_request(method, f"/runs/{quote(run, safe='')}{action}", **request)
