"""Custom models on a hub and nodes."""

from unittest.mock import Mock

import pytest
import tomli_w
from deployment.processes import ProcessDeployment, run_cli
from deployment.rig import ThreadedDeployment, wait_until, write_station
from sandbox import mischief
from sandbox.common import (
    EXAMPLES_DIRECTORY,
    FORECAST_SETTINGS,
    get_score,
    make_custom_model_settings,
)

import skerry
from skerry.cli.node import review_jobs
from skerry.config import Job
from skerry.errors import SkerryError
from skerry.models.custom.runner import ModelRunner, get_model_runner
from skerry.node import approvals
from skerry.pipeline import experiment, job_resolution
from skerry.protocol.jobs import parse_remote_job
from skerry.sandbox import UserCodeError


@pytest.fixture
def rig(tmp_path):
    """Yield a deployment that runs real experiments instead of test programs."""
    run_experiment = experiment.run_experiment
    with ThreadedDeployment(tmp_path) as rig:
        experiment.run_experiment = run_experiment
        yield rig


def run_to_completion(rig, job):
    return rig.client.result(rig.approve_run(rig.client.submit(job)))


@pytest.mark.parametrize(
    "model", ["net.py:Net", "forest.py:model", "boosted.py:model", "by_hand.py:Linear"]
)
def test_a_deployment_matches_the_simulation(rig, model):
    job = Job.of(**FORECAST_SETTINGS, model=f"{EXAMPLES_DIRECTORY}/{model}", lr=0.01)
    deployed = run_to_completion(rig, job)
    simulated = skerry.run([rig.directory / f"{name}.csv" for name in "abc"], job)
    assert deployed.job.sandbox and not simulated.job.sandbox
    for setting in "federated", "alone":
        expected = get_score(simulated, setting=setting)
        assert get_score(deployed, setting=setting) == pytest.approx(expected, rel=1e-3)
    assert get_score(deployed) < get_score(deployed, setting="naive")


def test_custom_code_requires_approval_and_is_shown_in_full(rig, capsys):
    job = make_custom_model_settings("pass # harmless\rmodel.weights += 1")
    job["code"]["requirements.txt"] = "numpy>=2"
    run = rig.client.submit(Job.of(**FORECAST_SETTINGS, **job))
    wait_until(lambda: all(approvals.list_pending_requests(rig.directory / name) for name in "abc"))
    assert rig.get_status(run) == "approving", "--accept builtin must not cover it"
    review_jobs(rig.directory / "a", no=True)
    output = capsys.readouterr().out
    for expected_text in (
        "|     model.weights += 1",
        "| numpy>=2",
        "hide data in the weights",
        "Hash:",
    ):
        assert expected_text in output
    assert "declined" in rig.client.watch(run).reason


def test_a_sandbox_violation_fails_the_job_with_its_cause_and_nodes_keep_running(rig, caplog):
    cases = mischief.build_violation_cases(rig.directory / "a", rig.server.port)
    for name in "read", "memory", "data in an error":
        body, cause = cases[name]
        with pytest.raises(SkerryError, match=cause) as failure:
            run_to_completion(
                rig,
                Job.of(**FORECAST_SETTINGS, **make_custom_model_settings(body), **mischief.SMALL),
            )
        assert mischief.SECRET not in str(failure.value)
    assert mischief.SECRET in caplog.text
    assert mischief.SECRET not in (rig.directory / "a" / "record.jsonl").read_text()
    assert (
        get_score(rig.client.result(rig.client.submit(Job.of(**FORECAST_SETTINGS, model="linear"))))
        > 0
    )


def test_without_a_sandbox_only_built_in_jobs_run(rig, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SkerryError, match="apt install bubblewrap"):
        rig.client._send_run_request(
            "0" * 12, "PUT", json={"job": {**FORECAST_SETTINGS, **make_custom_model_settings()}}
        )
    # Simulate a hub that has a sandbox, and nodes that do not.
    with monkeypatch.context() as patch:
        patch.setattr(
            "skerry.hub.scheduler.job_resolution", Mock(wraps=job_resolution, validate_job=Mock())
        )
        rig.client._send_run_request(
            "1" * 12, "PUT", json={"job": {**FORECAST_SETTINGS, **make_custom_model_settings()}}
        )
    assert "apt install bubblewrap" in rig.client.watch("1" * 12).reason
    assert (
        get_score(rig.client.result(rig.client.submit(Job.of(**FORECAST_SETTINGS, model="linear"))))
        > 0
    )


def test_a_received_job_cannot_name_a_file_or_run_other_code():
    with pytest.raises(SkerryError, match="does not hold the code"):
        parse_remote_job({"model": f"{EXAMPLES_DIRECTORY}/net.py:Net"})
    assert parse_remote_job({**make_custom_model_settings(), "sandbox": False}).sandbox
    with (
        ModelRunner(Job()).set_active(),
        pytest.raises(UserCodeError, match="not the code that was approved"),
    ):
        get_model_runner(Job.of(**make_custom_model_settings()))


def test_an_image_is_sent_to_node_processes_and_matches_the_simulation(tmp_path, image):
    data = {name: write_station(tmp_path / f"{name}.csv", i) for i, name in enumerate("abc")}
    job_path = tmp_path / "job.toml"
    job_path.write_text(tomli_w.dumps({**FORECAST_SETTINGS, "model": f"image:{image.name}"}))

    class IsolatedStorageDeployment(ProcessDeployment):
        def start_process(self, name, *flags):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("XDG_DATA_HOME", str(tmp_path / f"{name}-data"))
                super().start_process(name, *flags)

    with IsolatedStorageDeployment(tmp_path) as cluster:
        cluster.add_nodes(data)
        run = run_cli("submit", job_path, "--hub", tmp_path / "hub", "--no-wait").stdout.strip()
        for name in data:
            wait_until(lambda name=name: approvals.list_pending_requests(tmp_path / name), 120)
            review_jobs(tmp_path / name, yes=True)
        deployed = cluster.client.result(run)
    assert list((tmp_path / "a-data").glob("skerry/images/*.tar"))
    simulated = skerry.run([job_path, *data.values()])
    assert get_score(deployed) == pytest.approx(get_score(simulated), rel=1e-3)
    assert get_score(deployed) < get_score(deployed, setting="naive")
