"""A hub, three nodes and two simulations that release 0.1.0 left running, on synthetic data.

They are never regenerated. The sample holds no secret: the hub makes a new authority and admin,
and each member's key and token are the SHA-256 of its name.
"""

import hashlib
import json
import shutil
import sqlite3
import time
from contextlib import closing, nullcontext
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from deployment import rig
from polars.testing import assert_frame_equal

import skerry
from skerry.client.profile import Profile
from skerry.config import Job
from skerry.federation import CheckpointStore
from skerry.hub.orm_models import UsageRow
from skerry.hub.server import open_hub_server
from skerry.hub.server_config import HubSettings
from skerry.node import agent, approvals
from skerry.node.policy import Policy
from skerry.protocol.jobs import is_same_reference_job

SAMPLE = Path(__file__).parent / "stored" / "deployment-1.tar.xz"


def unpack_sample(directory):
    shutil.unpack_archive(SAMPLE, directory, filter="data")
    return directory


def write_secrets(member_directory, url="https://localhost", authority=""):
    secrets = {
        k: hashlib.sha256(f"{k} {member_directory.name}".encode()).hexdigest()
        for k in ("key", "token")
    }
    profile = json.loads(Profile.get_path(member_directory).read_text())
    Profile.get_path(member_directory).write_text(
        json.dumps(profile | secrets | {"url": url, "authority": authority})
    )


def assert_matches_csv(actual, path, tolerance=1e-4):
    expected = pl.read_csv(path, schema_overrides=actual.schema)
    assert_frame_equal(actual, expected, rel_tol=tolerance, abs_tol=tolerance)


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    directory = unpack_sample(tmp_path_factory.mktemp("upgraded"))
    runs = json.loads((directory / "runs.json").read_text())
    with closing(sqlite3.connect(directory / "hub" / "hub.db")) as db, db:
        db.execute("UPDATE runs SET submitted = ? WHERE id = ?", [time.time(), runs["repeat"]])
    with (
        patch.object(rig, "patch_experiment", lambda *_: nullcontext()),
        rig.ThreadedDeployment(directory, owners="") as deployment,
    ):
        deployment.runs, deployment.new = runs, pl.read_csv(directory / "new.csv")
        deployment.records = {
            name: (directory / name / "record.jsonl").read_text() for name in "abc"
        }
        for name in ("a", "b", "c", "town"):
            write_secrets(directory / name, deployment.hub.url, deployment.hub.authority)
        for name in "abc":
            deployment.start_node(name)
        yield deployment


def test_members_and_the_audit_log_are_preserved(upgraded):
    members = {item.name: (item.role, item.standing) for item in upgraded.client.members()}
    assert members == dict.fromkeys("abc", ("owner", "joined")) | {
        "admin": ("admin", "joined"),
        "town": ("outsider", "joined"),
        "gone": ("owner", "revoked"),
    }
    log = "".join(f"{e.member} {e.action} {e.subject}\n" for e in upgraded.client.audit())
    assert log.startswith((upgraded.directory / "audit.txt").read_text())


def test_a_finished_run_is_still_shared_and_predicts_as_it_did(upgraded):
    directory, done = upgraded.directory, upgraded.runs["done"]
    assert [item.calls for item in upgraded.hub.database.list_rows(UsageRow, member="town")] == [1]
    with skerry.Client(directory / "town") as town:
        assert_matches_csv(
            town.model("temp", 1).predict({"town": upgraded.new}), directory / "shared.csv"
        )
    owner_run = skerry.load(directory / "c" / "runs" / done)
    assert_matches_csv(owner_run.predict({"c": upgraded.new}), directory / "own.csv")
    assert set(owner_run.predict(upgraded.new)["model"]) == {"personal"}
    assert_frame_equal(upgraded.client.result(done).scores, owner_run.scores.filter(owner="all"))


def test_a_node_keeps_its_policy_approvals_and_record(upgraded):
    member_directory, runs = upgraded.directory / "c", upgraded.runs
    assert Policy.load(member_directory) == Policy(
        data=[member_directory / "data.csv"], max_share=0.8
    )
    approved = {
        item.run: item.terms.hash for item in approvals.list_approved_requests(member_directory)
    }
    for run in (runs[name] for name in ("done", "reference", "paused", "running")):
        assert f"c approved {run} {approved[run]}" in (upgraded.directory / "audit.txt").read_text()
    upgraded.wait_for_result(runs["running"])
    record = (member_directory / "record.jsonl").read_text()
    assert record.startswith(upgraded.records["c"]) and record != upgraded.records["c"]


def test_interrupted_runs_start_again_and_match_a_simulation(upgraded):
    """Nodes a and b had answered the step that each run stopped in, and c had not."""
    directory, runs, client = upgraded.directory, upgraded.runs, upgraded.client
    upgraded.wait_for_result(runs["running"])
    rig.wait_until((directory / "c" / "runs" / runs["running"] / "closed").exists)
    owner_run = skerry.load(directory / "c" / "runs" / runs["running"])
    source, new = {name: directory / name / "data.csv" for name in "abc"}, upgraded.new
    expected = skerry.run(source, owner_run.job).predict({"c": new})
    assert_frame_equal(owner_run.predict({"c": new}), expected, abs_tol=1e-4)
    assert set(owner_run.predict(new)["model"]) == {"personal"}
    client.resume(runs["paused"])
    upgraded.wait_for_result(runs["paused"])
    job = Job.of(**upgraded.hub.database.find_run(runs["paused"]).proposal.job)
    expected = skerry.run(source, job).predict({"town": new})
    assert_frame_equal(client.model("net").predict({"town": new}), expected, abs_tol=1e-2)


def test_a_waiting_run_needs_only_the_missing_approval(upgraded):
    run = upgraded.runs["waiting"]
    assert upgraded.get_status(run) == "approving"
    upgraded.wait_for_result(upgraded.approve_run(run, "c"))


def test_a_reference_job_repeats_without_asking_again(upgraded):
    run = upgraded.runs["repeat"]
    request = rig.wait_until(
        lambda: approvals.ApprovalRequest.find_by_run(upgraded.directory / "c", run)
    )
    approved = upgraded.hub.database.find_run(upgraded.runs["reference"]).proposal
    assert is_same_reference_job(request.terms, approved)
    upgraded.wait_for_result(run)
    assert [item.findings.keys() for item in upgraded.client.reference()[1:]] == [set("abc")] * 2


@pytest.mark.parametrize("command", ["run", "compare"])
def test_an_interrupted_simulation_starts_again_in_its_directory(command, tmp_path):
    if pl.DataFrame({"t": ["a"], "v": [1.5]}).hash_rows()[0] != 12307174968864846583:
        pytest.skip("this Polars version has other row hashes, so the data appears changed")
    directory = unpack_sample(tmp_path) / "interrupted"
    source = {name: tmp_path / name / "data.csv" for name in "abc"}
    job = Job.of(
        target="temp", horizon="2h", lookback="24h", calendar="none", out=directory / command
    )
    job = job.replace(trees=4, tree_depth=2, tree_min_weight=5, tree_patience=0)

    def compute_scores(job):
        if command == "run":
            return skerry.run(source, job).scores
        return skerry.compare(source, job, vary={"tree_depth": [1, 2]}, baselines=False).trials

    with patch.object(
        CheckpointStore, "put", autospec=True, side_effect=CheckpointStore.put
    ) as put:
        actual = compute_scores(job)
    assert_frame_equal(actual, compute_scores(job.replace(out=None)))
    entries = (key for call in put.call_args_list for key in call.args[1] if "/entry " in key)
    assert next(entries).endswith("linear/entry 0")


def _start_hub(member_directory):
    with open_hub_server(member_directory, HubSettings(port=0)):
        pass


@pytest.mark.parametrize(
    ("pattern", "open_directory"),
    [
        ("hub/format", _start_hub),
        ("hub/hub.db", _start_hub),
        ("c/format", agent.run_node_agent),
        ("c/policy.toml", agent.run_node_agent),
        ("c/profile.json", agent.run_node_agent),
        ("c/runs/*/request.json", approvals.list_pending_requests),
        (
            "c/runs/*/summary.json",
            lambda member_directory: skerry.load(_find_finished_run(member_directory)),
        ),
        (
            "c/runs/*/model/model.json",
            lambda member_directory: skerry.load(_find_finished_run(member_directory)),
        ),
        (
            "interrupted/run/*.sqlite",
            lambda member_directory: CheckpointStore(next(member_directory.glob("run/*.sqlite"))),
        ),
    ],
)
def test_a_newer_format_is_refused_as_such(pattern, open_directory, tmp_path):
    write_secrets(unpack_sample(tmp_path) / "c")
    if pattern.endswith("/format"):
        (tmp_path / pattern).write_text("99")
    for path in tmp_path.glob(pattern):
        if path.suffix in (".db", ".sqlite"):
            with closing(sqlite3.connect(path)) as db, db:
                newer = "UPDATE alembic_version SET version_num = '9999'"
                db.execute(newer if path.suffix == ".db" else "PRAGMA user_version = 99")
        else:
            text = path.read_text().replace('"format": 1', '"format": 99')
            path.write_text(text.replace("format = 1", "format = 99"))
    with pytest.raises(skerry.SkerryError, match="newer Skerry"):
        open_directory(tmp_path / pattern.partition("/")[0])


def _find_finished_run(member_directory):
    return next(member_directory.glob("runs/*/summary.json")).parent
