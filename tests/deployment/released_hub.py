"""A hub process on the stored deployment of release 0.1.0, which has finished runs."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
from deployment.processes import ProcessDeployment

from skerry.client.hub_client import Client
from skerry.client.profile import Profile

SAMPLE_ARCHIVE = Path(__file__).parents[1] / "core" / "stored" / "deployment-1.tar.xz"


def unpack_sample(directory):
    """Return the ids of the sample's runs, by their state."""
    shutil.unpack_archive(SAMPLE_ARCHIVE, directory, filter="data")
    return json.loads((directory / "runs.json").read_text())


def execute_sql(directory, statement, *parameters):
    with closing(sqlite3.connect(directory / "hub" / "hub.db")) as connection, connection:
        connection.execute(statement, parameters)


@contextmanager
def start_sample_hub(directory):
    with ProcessDeployment(directory) as cluster:
        admin = Profile.load(directory / "hub")
        for name in "a", "b", "c", "town":
            path = Profile.get_path(directory / name)
            fields = {
                field: hashlib.sha256(f"{field} {name}".encode()).hexdigest()
                for field in ("key", "token")
            }
            fields |= {"url": admin.url, "authority": admin.authority}
            path.write_text(json.dumps(json.loads(path.read_text()) | fields))
        cluster.client.members()
        yield cluster


def open_http_client(profile_directory):
    """Return a client with the member's bearer token and its browser session."""
    profile = Profile.load(profile_directory)
    headers = {"Authorization": f"Bearer {profile.token}"}
    http = httpx.Client(
        base_url=profile.url, verify=profile.create_tls_context(), headers=headers, timeout=60
    )
    code = Client(profile_directory).signin()
    assert http.post("/signin", data={"code": code}).status_code == 303
    return http
