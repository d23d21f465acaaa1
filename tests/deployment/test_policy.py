"""An owner's policy, approvals and audit log."""

import json

import pytest
from deployment.processes import run_cli
from deployment.rig import DEFAULT_JOB, ThreadedDeployment, wait_until, write_station

from skerry.errors import SkerryError
from skerry.federation import step
from skerry.node import approvals
from skerry.node.agent import _parse_task, run_node_agent
from skerry.node.policy import Policy, PolicyViolationError
from skerry.protocol.jobs import parse_remote_job


@step(id="test_policy.count_rows", discloses="counts of test rows")
def count_rows(owner):
    return {"rows": owner.cache["rows"]}


@pytest.fixture
def rig(tmp_path):
    with ThreadedDeployment(tmp_path, "ab") as rig:
        yield rig


def read_audit_log(rig, name):
    path = rig.directory / name / "record.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def wait_for_concerns(rig, run, name="a"):
    def find_concerns():
        requests = approvals.list_pending_requests(rig.directory / name)
        return next((request.concerns for request in requests if request.run == run), None)

    return " ".join(wait_until(find_concerns))


def test_nothing_runs_until_the_owner_approves_and_every_reply_is_audited(rig):
    rig.add_node("c", accept="nothing")
    run = rig.submit_program(lambda federation: federation.sum(count_rows))
    wait_until(
        lambda: rig.get_status(run) == "approving" and rig.client.progress(run).waiting_for == ["c"]
    )
    wait_until(lambda: approvals.list_pending_requests(rig.directory / "c"))
    output = run_cli("approve", rig.directory / "c", input="\n").stdout
    assert rig.hub.database.find_run(run).proposal.hash in output
    assert "target = ['level']" in output
    assert rig.get_status(run) == "approving"

    run_cli("approve", rig.directory / "c", input="y\n")
    assert rig.wait_for_result(run)["rows"] == 1200
    assert list(dict.fromkeys(line["sent"] for line in read_audit_log(rig, "c"))) == [
        "the names and kinds of columns",
        "approval",
        "counts of rows",
        "the ids of earlier runs",
        "counts of start and end times",
        "whether its cells differ from those of earlier jobs",
        "nothing",
        "counts of test rows",
    ]

    with pytest.raises(SkerryError, match="c: Its owner declined"):
        rig.wait_for_result(rig.approve_run(rig.submit_program(), "c", approved=False))


def test_a_standing_approval_excludes_jobs_that_could_single_out_an_owner(rig):
    for seed, name in enumerate("abc"):
        write_station(rig.directory / f"{name}.csv", seed, fetch=7.5 + seed)
    rig.add_node("c", rig.directory / "c.csv")
    rig.run_program(inputs=["wind"])
    run = rig.submit_program(model="trees", method="round-robin", inputs=["wind"])
    assert "unmasked" in wait_for_concerns(rig, run)
    assert "changing sets" in wait_for_concerns(
        rig, rig.submit_program(model="mlp", quorum=3, inputs=["wind"])
    )
    assert "fetch never changes" in wait_for_concerns(
        rig, rig.submit_program(model="trees", inputs=["fetch"]), "c"
    )
    rig.add_node("d")
    assert "differ from those of the last job" in wait_for_concerns(
        rig, rig.submit_program(inputs=["wind"])
    )
    # None of them blocks the queue.
    rig.run_program(nodes=["a,b,c"], inputs=["wind"])


def test_two_owners_are_refused_unless_both_allow_it_and_are_then_warned(rig):
    with pytest.raises(SkerryError, match="asks for 3 owners"):
        rig.run_program()
    for name in "ab":
        rig.stop_node(name)
        rig.start_node(name, min_owners=2)
    run = rig.submit_program(lambda federation: federation.sum(count_rows))
    assert "subtract its own part" in wait_for_concerns(rig, run)
    assert rig.wait_for_result(rig.approve_run(run))["rows"] == 800


def test_an_owner_over_max_share_rejects_training(rig):
    rig.add_node("c", write_station(rig.directory / "c.csv", hours=8000))
    with pytest.raises(SkerryError, match="c: It holds over 90%"):
        rig.run_program(lambda federation: federation.sum(count_rows))
    assert "counts of test rows" not in [line["sent"] for line in read_audit_log(rig, "c")]


def test_a_column_outside_the_policy_is_never_sent(rig):
    rig.add_node("c", write_station(rig.directory / "c.csv", margin=3), columns=["level,wind"])
    rig.run_program()
    assert list(read_audit_log(rig, "c")[0]["content"]["schema"]["column_types"]) == [
        "level",
        "wind",
    ]
    with pytest.raises(SkerryError, match="c: Its policy names columns"):
        rig.run_program(rename={"margin": "wind"})
    assert "margin" not in json.dumps(read_audit_log(rig, "c"))


def test_a_node_names_a_missing_target(rig):
    path = write_station(rig.directory / "c.csv")
    path.write_text(path.read_text().replace("level", "stage"))
    rig.add_node("c", path)
    with pytest.raises(
        SkerryError,
        match=r"^c: It has no level. Check the spelling with its owner, whose log has more.$",
    ):
        rig.run_program()


def test_a_job_cannot_turn_values_into_column_names_without_the_owner(rig):
    rows = [
        f"2024-01-{day:02},{customer},{day}"
        for day in range(1, 29)
        for customer in ("level", "Mowi")
    ]
    (rig.directory / "c.csv").write_text("\n".join(["time,customer,value", *rows]))
    rig.add_node("c", rig.directory / "c.csv")
    assert "Mowi" in wait_for_concerns(rig, rig.submit_program(), "c")
    assert not read_audit_log(rig, "c")


def test_a_run_keeps_the_data_that_it_started_with(rig):
    rig.add_node("c")

    def run_program(federation):
        rig.stop_node("c")
        write_station(rig.directory / "c.csv", hours=500)
        rig.start_node("c")
        return federation.sum(count_rows)

    assert rig.run_program(run_program)["rows"] == 1200
    run = rig.submit_program(lambda federation: federation.sum(count_rows))
    assert all("fewer than 3 owners" in wait_for_concerns(rig, run, name) for name in "abc")
    assert rig.wait_for_result(rig.approve_run(run))["rows"] == 1300
    assert not list((rig.directory / "c").glob("runs/*/work"))


@pytest.mark.parametrize(
    "policy",
    [{"targets": "wind"}, {"columns": "level"}, {"tasks": "regress"}, {"models": "trees,mlp"}],
)
def test_a_policy_rejects_jobs_outside_its_allowlists(policy):
    job = DEFAULT_JOB.replace(task="forecast", inputs=["wind"])
    Policy().validate_job(job, 3)
    with pytest.raises(PolicyViolationError, match=f"policy's {next(iter(policy))} do not include"):
        Policy.of(**policy).validate_job(job, 3)


@pytest.mark.parametrize("setting", ["data", "out", "start_from"])
def test_a_job_cannot_name_a_path(setting):
    with pytest.raises(SkerryError, match=f"cannot name a path, as {setting} does"):
        parse_remote_job({"target": "level", setting: "somewhere"})


def test_a_node_directory_is_locked_by_one_process(rig):
    with pytest.raises(SkerryError, match="Another Skerry process"):
        run_node_agent(rig.directory / "a")


@pytest.mark.parametrize("fields", [{}, {"protocol": 3, "added": 1}])
def test_a_node_names_both_protocol_versions_when_they_differ(fields):
    frame = json.dumps({"run": "0" * 12, "kind": "describe", **fields}).encode()
    with pytest.raises(
        SkerryError, match=f"version {fields.get('protocol', 1)}, and this node version 2"
    ):
        _parse_task(frame)
