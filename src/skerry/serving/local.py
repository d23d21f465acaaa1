"""`skerry serve`: one run's model behind the prediction API."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException

from skerry.client.profile import generate_token
from skerry.errors import SkerryError
from skerry.inference.predictor import Predictor
from skerry.protocol.models import get_model_name
from skerry.serving import api, web
from skerry.serving.certificates import ServerCertificate
from skerry.serving.determinism_check import NondeterministicModelError
from skerry.serving.http_server import HttpServer
from skerry.serving.limits import ServingLimits
from skerry.serving.model_cache import LoadedModel
from skerry.storage.serialization import write_file_atomically

KEY_FILE, _MIN_KEY_LENGTH = "serve.key", 16


class LocalModelService(api.ModelService):
    """Serves one model with one API key. The instance also acts as the only caller."""

    def __init__(self, run_directory: Path, name: str | None, limits: ServingLimits) -> None:
        super().__init__(limits)
        predictor = Predictor.load(run_directory)
        self.name = get_model_name(predictor.job.replace(name=name) if name else predictor.job)
        self.model = LoadedModel(self.name, 1, predictor)
        self.key = _load_or_create_key(run_directory / KEY_FILE)

    def authenticate_key(self, key: str) -> Any:
        return self if secrets.compare_digest(key.encode(), self.key.encode()) else None

    def get_model(self, caller: Any, name: str, version: int | None) -> LoadedModel:
        if name != self.name or version not in (None, 1):
            raise HTTPException(404, f"The only model here is {self.name}, version 1.")
        return self.model

    @contextmanager
    def track_call(
        self, caller: Any, name: str, version: int | None
    ) -> Iterator[api.PredictionCall]:
        yield api.PredictionCall(self.get_model(caller, name, version))


def create_local_app(service: LocalModelService) -> FastAPI:
    app = web.create_base_app("Skerry model", {NondeterministicModelError: 409})
    app.state.model_service = service
    web.add_prediction_routes(app)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    return app


def create_local_server(
    service: LocalModelService, listener: socket.socket, certificate: Path | None, key: Path | None
) -> HttpServer:
    if not certificate and not ip_address(listener.getsockname()[0]).is_loopback:
        raise SkerryError(
            "Without TLS the key and the rows would cross the network unencrypted. Give "
            "--certificate and --key, or keep --host 127.0.0.1 behind a proxy of your own."
        )
    server_certificate = ServerCertificate(certificate, key) if certificate else None
    return HttpServer(create_local_app(service), server_certificate, service.limits.max_connections)


def _load_or_create_key(path: Path) -> str:
    try:
        if not (key := os.environ.get("SKERRY_KEY")):
            if not path.exists():
                write_file_atomically(path, generate_token().encode(), 0o600)
            key = path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise SkerryError(f"Cannot keep a key in {path}: {error}. Set SKERRY_KEY.") from None
    if len(key := key.strip()) < _MIN_KEY_LENGTH:
        raise SkerryError(f"The key in SKERRY_KEY or {path} needs {_MIN_KEY_LENGTH} characters.")
    return key
