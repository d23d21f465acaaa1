"""Column names match across spellings, in inference input and in a node's file."""

import pytest
from deployment.rig import ThreadedDeployment
from polars.testing import assert_frame_equal
from stations import make_stations, write_csv_files

import skerry
from skerry.pipeline.experiment import run_experiment
from skerry.protocol.jobs import parse_remote_job

TASKS = [{"horizon": 3, "lookback": 24}, {"task": "impute"}, {"task": "regress"}]


def uppercase_column_names(frame):
    return frame.rename(lambda name: name.upper().replace("_", " "))


@pytest.mark.parametrize("task", TASKS)
def test_predictions_are_independent_of_column_spelling(task):
    data = make_stations(2, hours=500)
    run = skerry.run(data, target="temp", model="linear", **task)
    new_data = data["owner-0"]
    assert_frame_equal(run.predict(uppercase_column_names(new_data)), run.predict(new_data))


@pytest.mark.parametrize("task", TASKS)
def test_node_training_is_independent_of_column_spelling(task, tmp_path):
    data, job = make_stations(hours=500), skerry.Job.of(target="temp", model="linear", **task)
    expected = skerry.run(data, job).findings.run_result.scores["rmse"]
    with ThreadedDeployment(tmp_path, owners="") as deployment:
        for path in write_csv_files(
            data | {"owner-0": uppercase_column_names(data["owner-0"])}, tmp_path / "in"
        ).iterdir():
            deployment.add_node(path.stem, path)

        def compute_scores(federation):
            resolved_job = parse_remote_job(deployment.client.runs()[0].job)
            return run_experiment(resolved_job, federation).run_result.scores

        deployment.program = compute_scores
        actual = deployment.wait_for_result(deployment.client.submit(job))["rmse"]
    assert actual == pytest.approx(expected[: len(actual)], abs=1e-4)


def test_conflicting_node_units_are_rejected_unless_job_sets_units(tmp_path):
    job = skerry.Job.of(target="temp", model="linear", **TASKS[0])
    with ThreadedDeployment(tmp_path, owners="") as deployment:
        for path, unit in zip(
            write_csv_files(make_stations(hours=500), tmp_path / "in").iterdir(), "CCF", strict=True
        ):
            header, rows = path.read_text().split("\n", 1)
            path.write_text(f"{header}\n,deg{unit},,deg\n{rows}")
            deployment.add_node(path.stem, path)
        deployment.program = lambda _: {}
        with pytest.raises(skerry.SkerryError, match=r"temp is in different units: .*--units"):
            deployment.wait_for_result(deployment.client.submit(job))
        deployment.wait_for_result(deployment.client.submit(job.replace(units="temp=C")))
