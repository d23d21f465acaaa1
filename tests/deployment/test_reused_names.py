"""A name that is invited again after a revocation inherits nothing."""

import httpx
import polars as pl
import pytest
from deployment.released_hub import execute_sql, open_http_client, start_sample_hub, unpack_sample
from deployment.rig import DEFAULT_JOB, wait_until

from skerry.client.connection import HubConnection
from skerry.client.hub_client import Client, join_hub
from skerry.client.profile import Invite, Profile
from skerry.config import Job
from skerry.errors import SkerryError
from skerry.protocol.messages import compute_digest


@pytest.fixture
def cluster(tmp_path):
    runs = unpack_sample(tmp_path)
    with start_sample_hub(tmp_path) as cluster:
        cluster.runs, cluster.rows = runs, {"town": pl.read_csv(tmp_path / "new.csv")}
        yield cluster


def replace_member(cluster, name, role):
    cluster.client.revoke(name)
    join_hub(cluster.directory / f"new-{name}", cluster.client.invite(name, role))
    return Client(cluster.directory / f"new-{name}")


@pytest.mark.parametrize("role", ["owner", "analyst"])
def test_a_reused_name_inherits_no_runs_models_or_consents(cluster, role):
    for name in "abc":
        Client(cluster.directory / name).models.open("temp")
    old_member = Client(cluster.directory / "a")
    own_run = old_member.submit(DEFAULT_JOB.replace(nodes="b,c"))
    assert old_member.reference() and old_member.models.usage() and old_member.models.versions()

    new_member = replace_member(cluster, "a", role)
    assert (
        new_member.runs()
        == new_member.reference()
        == new_member.models.versions()
        == new_member.models.usage()
        == []
    )
    http, finished_run = open_http_client(cluster.directory / "new-a"), cluster.runs["done"]
    paths = [
        f"/v1/runs/{finished_run}/outcome",
        f"/v1/runs/{own_run}",
        f"/runs/{finished_run}/report",
    ]
    for path in [*paths, "/models/temp", "/v1/models/temp"]:
        assert http.get(path).status_code == 404, path
    for route in (
        "POST /v1/models/temp/retire?version=1",
        "POST /v1/models/temp/release?version=1",
        "POST /v1/models/temp/key",
        "DELETE /v1/models/temp/shares/town",
        "DELETE /v1/competitions/temp",
    ):
        assert http.request(*route.split()).status_code in (403, 404), route
    with pytest.raises(SkerryError, match="already a run"):
        new_member._send_run_request(
            own_run, "PUT", json={"job": {"target": "level", "horizon": "2h"}}
        )
    with pytest.raises(SkerryError, match="a was revoked"):
        Client(cluster.directory / "town").models.enter("temp", Job.of(model="linear"))
    assert Client(cluster.directory / "town").model("temp").predict(cluster.rows).height
    new_run = new_member.submit(DEFAULT_JOB)
    assert [run.id for run in new_member.runs()] == [new_run]


def test_a_reused_name_and_credential_inherit_no_share_usage_key_or_session(cluster):
    town, profile = Client(cluster.directory / "town"), Profile.load(cluster.directory / "town")
    town.model("temp").predict(cluster.rows)
    key, http = town.models.new_key("temp"), open_http_client(cluster.directory / "town")

    cluster.client.revoke("town")
    invite = Invite.from_string(cluster.client.invite("town", "outsider"))
    join_request = {"credential": compute_digest(profile.token), "key": "0" * 64}
    HubConnection(invite).send_request("POST", "/join", json=join_request)
    assert town.models.versions() == town.models.usage() == []
    assert http.get("/usage").headers["Location"] == "/signin"

    owners = [Client(cluster.directory / name) for name in "abc"]
    waiting_for = [owner.models.share("temp", "town", 1, 0.5) for owner in owners]
    assert waiting_for == [["b", "c"], ["c"], []]
    assert town.model("temp").predict(cluster.rows).height
    assert [(usage.member, usage.calls) for usage in town.models.usage()] == [("town", 1)]
    assert {usage.member for usage in owners[0].models.usage()} >= {"town", "town (revoked #1)"}
    assert "town (revoked #1)" in open_http_client(cluster.directory / "a").get("/models/temp").text
    url, headers = f"{profile.url}/v1/models/temp", {"Authorization": f"Bearer {key}"}
    assert httpx.get(url, headers=headers, verify=profile.create_tls_context()).status_code == 401


def test_a_run_is_cancelled_if_the_hub_crashed_during_its_owners_revocation(tmp_path):
    runs = unpack_sample(tmp_path)
    execute_sql(tmp_path, "UPDATE members SET standing='revoked', credential=NULL WHERE name='c'")
    with start_sample_hub(tmp_path) as cluster:
        wait_until(lambda: cluster.client.progress(runs["waiting"]).status == "cancelled", 10)
        join_hub(tmp_path / "new-c", cluster.client.invite("c"))
        assert open_http_client(tmp_path / "new-c").get("/v1/tasks?wait=0.2").status_code == 204
