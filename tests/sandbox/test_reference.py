"""The reference job, on synthetic stations that share their weather."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from deployment.rig import ThreadedDeployment, wait_until

from skerry.cli.reference import list_reference_checks
from skerry.config import Job
from skerry.errors import SkerryError
from skerry.node import approvals
from skerry.pipeline import experiment
from skerry.protocol.jobs import parse_remote_job

DAY_COUNT, OWNERS = 150, "abcde"
JOB = Job.of(target="level", horizon="6h", lookback="1d", model="linear", reference="2s")


def make_station(seed):
    step_count = 4 * DAY_COUNT
    weather = np.convolve(
        np.random.default_rng(9).normal(size=step_count), 0.8 ** np.arange(20), "same"
    )
    noise = np.random.default_rng(seed).normal(size=(2, step_count))
    times = [datetime(2024, 1, 1) + timedelta(hours=6 * i) for i in range(step_count)]
    return pl.DataFrame({"time": times, "level": 10 + weather + noise[0] / 3, "wind": 5 + noise[1]})


def test_the_hub_repeats_a_reference_job_and_shows_drift_to_every_owner(tmp_path, capsys):
    def replace_data_file(name, frame):
        frame.write_csv(tmp_path / "draft")
        return (tmp_path / "draft").replace(tmp_path / f"{name}.csv")

    def get_latest_statuses():
        return next((check.findings for check in rig.client.reference() if check.findings), {})

    run_experiment = experiment.run_experiment
    with ThreadedDeployment(tmp_path, owners="") as rig:
        experiment.run_experiment = run_experiment
        for i, name in enumerate(OWNERS):
            rig.add_node(name, replace_data_file(name, make_station(i)))
        first_run = rig.client.submit(JOB)
        wait_until(lambda: approvals.list_pending_requests(tmp_path / "a"))
        assert "without asking again" in " ".join(
            approvals.list_pending_requests(tmp_path / "a")[0].concerns
        )
        rig.wait_for_result(rig.approve_run(first_run))
        assert get_latest_statuses() == dict.fromkeys(OWNERS, "steady")

        is_recent, level = pl.int_range(pl.len()) >= 4 * (DAY_COUNT - 14), pl.col("level")
        replace_data_file("c", make_station(2).with_columns(level + is_recent * level.std()))
        replace_data_file("e", make_station(4).filter(~is_recent))
        expected = {**get_latest_statuses(), "c": "level changed", "e": "no recent data"}
        wait_until(
            lambda: "steady" not in (get_latest_statuses()["c"], get_latest_statuses()["e"]), 120
        )
        assert get_latest_statuses() == expected
        list_reference_checks(hub=tmp_path / "a")
        assert "c: level changed; e: no recent data" in capsys.readouterr().out

        rig.stop_node("a")
        rig.start_node("a", reference=False)
        (request,) = wait_until(lambda: approvals.list_pending_requests(tmp_path / "a"), 120)
        rig.client.cancel(request.run)
        wait_until(lambda: rig.hub.database.find_run(request.run).closed)
        assert rig.client.reference()[0].run == request.run, "cancelling ends the repeats"


def test_a_reference_job_requires_the_linear_model():
    with pytest.raises(SkerryError, match="linear"):
        parse_remote_job({"target": "level", "horizon": "1h", "reference": "1d"})
