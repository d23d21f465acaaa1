"""A node's main loop: poll the hub for a task, handle it, and retry after any outage."""

import io
import json
import logging
import random
import threading
from pathlib import Path
from typing import Any

from skerry.client.connection import HubConnection, HubUnavailableError, RequestRejectedError
from skerry.client.hub_client import join_hub
from skerry.client.profile import Invite, Profile
from skerry.config.reader_options import parse_data_url
from skerry.errors import SkerryError
from skerry.federation.secure_aggregation import derive_public_key
from skerry.node import audit_log
from skerry.node.policy import PATH_SETTINGS, Policy, PolicyViolationError
from skerry.node.task_handler import TaskHandler
from skerry.protocol.messages import MAX_ARRAY_BYTES, MAX_MESSAGE_BYTES, PROTOCOL_VERSION, NodeTask
from skerry.sandbox import UserCodeError, images
from skerry.storage.checkpoints import CheckpointStorageError
from skerry.storage.state_directory import lock_state_directory

log = logging.getLogger(__name__)

_TRANSIENT_ERRORS = (HubUnavailableError, CheckpointStorageError, OSError)

TaskWithArguments = tuple[NodeTask, bytes]


def run_node_agent(
    directory: Path, invite: str | None = None, stop: threading.Event | None = None, **changes: Any
) -> None:
    """Apply `changes` to the policy in `directory`, and run that node until `stop` is set."""
    if invite and (role := Invite.from_string(invite).role) != "owner":
        raise SkerryError(f"That invite is for an {role}. Use it with `skerry login`.")
    if not invite and not Profile.get_path(directory).exists():
        raise SkerryError(f"{directory} holds no node yet. Start it with --invite and --data.")
    with lock_state_directory(directory):
        policy = _update_policy(directory, changes)
        profile = join_hub(directory, invite) if invite else Profile.load(directory)
        if profile.role != "owner":
            raise SkerryError(f"{directory} holds the profile of an {profile.role}, not a node.")
        key = derive_public_key(profile.key)[:16]
        log.info("The node %s, with key %s, works for %s", profile.name, key, profile.url)
        NodeAgent(directory, profile, policy).process_tasks(stop or threading.Event())


def _update_policy(directory: Path, changes: dict[str, Any]) -> Policy:
    policy = Policy.load(directory).replace(**changes)
    if not policy.data:
        raise SkerryError("Say where this owner's data is, with --data PATH.")
    for name in PATH_SETTINGS:
        for path in getattr(policy, name):
            if not parse_data_url(path) and not path.exists():
                flag = name.replace("_", "-")
                raise SkerryError(f"There is no file or folder {path}. Give another with --{flag}.")
    if changes:
        policy = policy.resolve_paths()
        policy.save(directory)
    return policy


class NodeAgent:
    def __init__(self, directory: Path, profile: Profile, policy: Policy) -> None:
        self._directory, self._hub = directory, HubConnection(profile)
        self._task_handler = TaskHandler(directory, profile, policy, self._download_image)

    def process_tasks(self, stop: threading.Event) -> None:
        delay, delivery = 0.0, None
        while not stop.wait(delay * random.uniform(0.5, 1)):
            try:
                delivery = (
                    self._process_task(*delivery)
                    if delivery
                    else self._request_next_task("GET", "/tasks")
                )
            except (RequestRejectedError, *_TRANSIENT_ERRORS) as error:
                if isinstance(error, RequestRejectedError) and error.status == 401:
                    raise
                # HTTP 404 only means that the run advanced or was paused in the meantime.
                if not delay and getattr(error, "status", None) != 404:
                    log.warning("%s (Trying again.)", error)
                delay, delivery = min(30, max(0.1, 1.5 * delay)), None
            else:
                delay = 0
        self._hub.close()

    def _process_task(self, task: NodeTask, args: bytes) -> TaskWithArguments | None:
        path = f"/tasks/{task.id}"
        try:
            reply = self._task_handler.handle_task(task, args)
        except _TRANSIENT_ERRORS:
            raise
        except Exception as error:
            # Any other message may quote the owner's data, so it is only logged.
            reason = f"It failed at {task.step or task.kind}. Its log says why."
            reason = (
                str(error) if isinstance(error, PolicyViolationError | UserCodeError) else reason
            )
            log.error("Run %s: %s", task.run, error, exc_info=not isinstance(error, SkerryError))
            audit_log.append_audit_record(self._directory, task.run, "a refusal", content=reason)
            self._hub.send_request("PUT", f"{path}/refusal", json={"reason": reason[:2000]})
            return None
        if reply is None:
            return None
        return self._request_next_task("PUT", f"{path}/reply", content=reply)

    def _download_image(self, digest: str) -> None:
        with (
            self._hub.stream_response("GET", f"/images/{digest}") as response,
            images.receive_archive(digest) as write_chunk,
        ):
            for chunk in response.iter_raw():
                write_chunk(chunk)

    def _request_next_task(
        self, method: str, path: str, **request: Any
    ) -> TaskWithArguments | None:
        """Send a long-poll request, and return the next task from its response, if any."""
        with self._hub.stream_response(method, path, params={"wait": 20}, **request) as response:
            chunks, prefix, args = response.iter_raw(), b"", io.BytesIO()
            while len(prefix) <= MAX_MESSAGE_BYTES and (chunk := next(chunks, b"")):
                prefix += chunk
            # The arguments get a buffer of their own, which `getvalue` then need not copy.
            end = 4 + int.from_bytes(prefix[:4], "little")
            args.write(prefix[end:])
            for chunk in chunks:
                args.write(chunk)
                if args.tell() > MAX_ARRAY_BYTES:
                    raise SkerryError(f"The hub sent over {MAX_ARRAY_BYTES} bytes at once.")
        if response.status_code == 204:
            return None
        return _parse_task(prefix[4:end]), args.getvalue()


def _parse_task(frame: bytes) -> NodeTask:
    try:
        fields = json.loads(frame)
        if (version := fields.get("protocol", 1)) == PROTOCOL_VERSION:
            return NodeTask.model_validate(fields)
    except ValueError, AttributeError:
        raise SkerryError("The hub sent a malformed task. Check the hub's log.") from None
    raise SkerryError(
        f"The hub uses protocol version {version!r:.20}, and this node version {PROTOCOL_VERSION}. "
        "Install the same release of Skerry on both."
    )
