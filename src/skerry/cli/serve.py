"""skerry serve."""

import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from skerry.cli.logs import log_to_stderr
from skerry.serving.limits import ServingLimits


def serve_model(
    run: Path,
    /,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**16))] = 8000,
    name: str | None = None,
    certificate: Path | None = None,
    key: Path | None = None,
    limits: Annotated[ServingLimits | None, Parameter(name="*")] = None,
) -> None:
    """Serve a run's model. Callers need the key in SKERRY_KEY, or else in RUN/serve.key.

    Parameters
    ----------
    run
        A run directory. At a node, that is DIR/runs/ID, with the owner's personal model.
    host
        The address to listen on. A non-loopback address needs a certificate.
    port
        The port to listen on.
    name
        The model's name in the API. By default the job's, such as pm25-forecast.
    certificate
        A certificate chain for TLS, as PEM.
    key
        The private key of the certificate.
    """
    from skerry.serving import local, web

    log_to_stderr()
    service = local.LocalModelService(run, name, limits or ServingLimits())
    with web.create_listener(host, port) as listener:
        server = local.create_local_server(service, listener, certificate, key)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(
            f"http{'s' * bool(certificate)}://{address}/v1/models/{service.name}/predict",
            flush=True,
        )
        key_source = "SKERRY_KEY" if os.environ.get("SKERRY_KEY") else run / local.KEY_FILE
        print(
            f"POST rows there with `Authorization: Bearer KEY`. KEY is in {key_source}.",
            file=sys.stderr,
        )
        server.run([listener])
