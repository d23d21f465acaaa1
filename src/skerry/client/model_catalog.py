"""A hub's models, shares and competitions, from Python: `Client(directory).models`."""

import secrets
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from skerry.client.connection import HubConnection
from skerry.config import Job
from skerry.protocol.jobs import serialize_job
from skerry.protocol.models import Competition, ModelVersion, UsageRecord


class ModelCatalog:
    """Methods that need every owner's consent return the names of the pending owners."""

    def __init__(self, connection: HubConnection, package_job: Callable[[Job], Job]) -> None:
        self._connection, self._package_job = connection, package_job

    def versions(self) -> list[ModelVersion]:
        return [ModelVersion(**fields) for fields in self._request_json("GET", ["models"])]

    def promote(self, name: str, version: int) -> None:
        self._request_json("POST", ["models", name, "promote"], params={"version": version})

    def roll_back(self, name: str) -> None:
        self._request_json("POST", ["models", name, "rollback"])

    def retire(self, name: str, version: int) -> None:
        self._request_json("POST", ["models", name, "retire"], params={"version": version})

    def release(self, name: str, version: int) -> list[str]:
        path = ["models", name, "release"]
        return self._request_json("POST", path, params={"version": version})["waiting_for"]

    def new_key(self, name: str) -> str:
        return self._request_json("POST", ["models", name, "key"])["token"]

    def void_key(self, name: str) -> None:
        self._request_json("DELETE", ["models", name, "key"])

    def share(self, name: str, member: str, quota: int, price: Decimal | float = 0) -> list[str]:
        body = {"quota": quota, "price": str(price)}
        return self._request_json("PUT", ["models", name, "shares", member], json=body)[
            "waiting_for"
        ]

    def unshare(self, name: str, member: str) -> None:
        self._request_json("DELETE", ["models", name, "shares", member])

    def usage(self, month: str | None = None) -> list[UsageRecord]:
        records = self._request_json("GET", ["usage"], params={"month": month} if month else {})
        return [UsageRecord(**fields) for fields in records]

    def competitions(self) -> list[Competition]:
        return [Competition(**fields) for fields in self._request_json("GET", ["competitions"])]

    def open(self, name: str, daily: int = 5) -> list[str]:
        return self._request_json("PUT", ["competitions", name], json={"daily": daily})[
            "waiting_for"
        ]

    def close(self, name: str) -> None:
        self._request_json("DELETE", ["competitions", name])

    def enter(self, name: str, job: Job) -> str:
        """Submit `job`, which has only model and training settings, and return the run's id."""
        run_id = secrets.token_hex(6)
        entry = {
            "job": serialize_job(
                self._package_job(job) if job.has_custom_code else job, defaults=False
            )
        }
        self._request_json("PUT", ["competitions", name, "entries", run_id], json=entry)
        return run_id

    def _request_json(self, method: str, segments: list[str], **request: Any) -> Any:
        # A rollback is not idempotent, so only GET requests are retried.
        send = (
            self._connection.send_with_retries if method == "GET" else self._connection.send_request
        )
        response = send(
            method, "".join(f"/{quote(segment, safe='')}" for segment in segments), **request
        )
        return response.json() if response.content else None
