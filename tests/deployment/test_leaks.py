"""What an analyst and the other owners can learn from nodes that run with `--accept builtin`."""

import json
from datetime import timedelta

import polars as pl
import pytest
from deployment.calendars import START_DATE, WEEKDAYS, add_private_columns, make_farm
from deployment.processes import ProcessDeployment, run_cli
from deployment.rig import wait_until
from polars.testing import assert_frame_equal

from skerry import Client, Job, SkerryError, load, run
from skerry.node import approvals
from skerry.storage.serialization import pack_state

JOB = Job.of(
    task="regress", target="growth", model="linear", valid_from=START_DATE + timedelta(490)
)


def write_farm(deployment, name, week_count=100):
    farm = make_farm(WEEKDAYS[name], week_count)
    if name == "north":
        farm = add_private_columns(farm).with_columns(lice=pl.col("feed") / 10)
    else:
        farm = farm.with_columns(lice=None)
    farm.write_csv(path := deployment.directory / f"{name}.csv")
    return path


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ProcessDeployment(tmp_path_factory.mktemp("leaks")) as deployment:
        deployment.paths = {name: write_farm(deployment, name) for name in WEEKDAYS}
        deployment.add_nodes(deployment.paths, "--accept", "builtin")
        invite = deployment.client.invite("analyst", "analyst")
        run_cli("login", deployment.directory / "analyst", "--invite", invite)
        with Client(deployment.directory / "analyst") as deployment.analyst:
            deployment.first_run = deployment.analyst.submit(JOB.replace(model="linear,trees"))
            deployment.analyst.result(deployment.first_run).save(deployment.directory / "result")
            yield deployment


def submit_and_get_concerns(deployment, job):
    """Return the run and the concerns that make every node wait, or none if it finishes."""
    run_id = deployment.analyst.submit(job)

    def list_pending_requests():
        requests = (
            approvals.list_pending_requests(deployment.directory / name) for name in WEEKDAYS
        )
        return [request for pending in requests for request in pending if request.run == run_id]

    wait_until(
        lambda: (
            len(list_pending_requests()) == len(WEEKDAYS)
            or deployment.analyst.progress(run_id).status in ("done", "failed")
        )
    )
    assert deployment.analyst.progress(run_id).status != "failed"
    return run_id, " ".join(list_pending_requests()[0].concerns) if list_pending_requests() else ""


def test_an_author_gets_scores_and_no_statistics_of_the_data(deployment):
    result = load(deployment.directory / "result")
    statistics = result.findings.run_result.statistics
    assert pack_state({"value": statistics}) == pack_state({"value": statistics.redact()})
    assert result.predictor.shared_pipeline is None
    assert result.scores["owner"].unique().to_list() == ["all"]
    owner_run = load(deployment.directory / "south" / "runs" / deployment.first_run)
    preprocessor = owner_run.predictor.pipeline.preprocessor
    stripped = preprocessor.strip_training_sums()
    assert pack_state({"value": preprocessor}) == pack_state({"value": stripped})
    typical_feed = deployment.analyst.model("growth-regress").schema.usual["feed"]
    assert all(value == round(value) for value in typical_feed)


def test_a_column_of_one_owner_is_not_disclosed_to_other_parties(deployment):
    for name in ("result", "south", "west", "hub/runs"):
        files = [path for path in (deployment.directory / name).rglob("*") if path.is_file()]
        assert files
        assert not [path for path in files if b"secret_" in path.read_bytes()]
    schema = deployment.analyst.model("growth-regress").schema
    assert list(schema.columns) == ["feed", "temperature"]
    assert "secret_" not in schema.model_dump_json()


def test_an_owner_uses_its_own_column_and_a_simulation_shows_the_same(deployment):
    owner_run = load(deployment.directory / "north" / "runs" / deployment.first_run)
    errors = dict(owner_run.scores.filter(owner="north", metric="rmse")["setting", "value"].rows())
    assert errors["federated"] < errors["shared"] / 2
    simulated = run(deployment.paths, JOB.replace(model="linear,trees"))
    expected = simulated.scores.filter(
        pl.col("owner").is_in(["north", "all"]), pl.col("setting") != "pooled"
    )
    assert_frame_equal(owner_run.scores, expected, rel_tol=1e-4)
    source = {"north": deployment.paths["north"]}
    assert_frame_equal(owner_run.predict(source), simulated.predict(source), rel_tol=1e-4)


def test_a_target_that_one_owner_has_gets_no_model_and_no_score(deployment):
    result = deployment.analyst.result(deployment.analyst.submit(JOB.replace(target="growth,lice")))
    assert result.scores["target"].unique().to_list() == ["growth"]
    assert "Left out the target lice" in " ".join(result.findings.run_result.statistics.notes)
    with pytest.raises(SkerryError, match="Fewer than 3 owners have values for lice"):
        deployment.analyst.result(deployment.analyst.submit(JOB.replace(target="lice")))


@pytest.mark.parametrize(
    "typo",
    [{"target": "grwoth"}, {"inputs": "secret"}, {"categories": "secret"}, {"where": "secret=1"}],
)
def test_a_mistyped_name_lists_no_columns(deployment, typo):
    progress = deployment.analyst.watch(deployment.analyst.submit(JOB.replace(**typo)))
    assert progress.status == "failed"
    assert next(iter(typo.values()))[:6] in progress.reason
    assert not any(name in progress.model_dump_json() for name in ("secret_", "feed"))
    for line in (deployment.directory / "north" / "record.jsonl").read_text().splitlines():
        assert "secret_" not in line or json.loads(line)["sent"] != "a refusal"


def test_an_author_sees_no_column_names_while_its_job_waits(deployment):
    run_id, concerns = submit_and_get_concerns(deployment, JOB.replace(missing="412"))
    assert "missing" in concerns
    assert "feed" not in deployment.analyst.progress(run_id).model_dump_json()
    deployment.analyst.cancel(run_id)


def test_a_date_that_moves_one_owners_row_waits_for_every_owner(deployment):
    job = JOB.replace(valid_from=START_DATE + timedelta(491))
    run_id, concerns = submit_and_get_concerns(deployment, job)
    assert f"differ from those of run {deployment.first_run}"[:25] in concerns
    assert "column statistics" not in [
        entry["sent"]
        for line in (deployment.directory / "north" / "record.jsonl").read_text().splitlines()
        if (entry := json.loads(line))["run"] == run_id
    ]
    # Neither a repeat nor another model waits behind it.
    assert not submit_and_get_concerns(deployment, JOB)[1]
    assert (
        "fewer than 3 owners" in run_cli("approve", deployment.directory / "north", "--yes").stdout
    )
    for name in ("south", "west"):
        approvals.ApprovalRequest.find_by_run(deployment.directory / name, run_id).record_decision(
            deployment.directory / name, True
        )
    assert deployment.analyst.watch(run_id).status == "done"


def test_new_rows_wait_until_all_owners_have_some_even_after_a_restart(deployment):
    deployment.kill_process("north")
    deployment.start_process("north")
    write_farm(deployment, "south", 101)
    run_id, concerns = submit_and_get_concerns(deployment, JOB)
    assert "fewer than 3 owners" in concerns
    deployment.analyst.cancel(run_id)
    for name in WEEKDAYS:
        write_farm(deployment, name, 101)
    assert not submit_and_get_concerns(deployment, JOB)[1]
