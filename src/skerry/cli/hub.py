"""skerry hub."""

import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from skerry.cli.logs import log_to_stderr
from skerry.hub.server_config import HubSettings
from skerry.storage.state_directory import lock_state_directory


def start_hub(
    directory: Path,
    /,
    *,
    settings: Annotated[HubSettings | None, Parameter(name="*")] = None,
    new_authority: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Start a hub. The first start creates keys, DIRECTORY/ca.pem and the admin's profile.

    Settings are saved in DIRECTORY/hub.toml, so later starts need only DIRECTORY.

    Parameters
    ----------
    directory
        The hub's state directory.
    new_authority
        Start even if existing members would reject the certificate. They need new invites.
    """
    # Before the slow imports, so that a command that follows at once waits for this hub.
    with lock_state_directory(directory):
        from skerry.hub.server import open_hub_server

    log_to_stderr()
    settings = settings or HubSettings()
    # A password on the command line would be visible to every user of the machine.
    settings = settings.replace(
        database=settings.database or os.environ.get("SKERRY_DATABASE") or None
    )
    with open_hub_server(directory, settings, new_authority) as server:
        server.serve_forever()
