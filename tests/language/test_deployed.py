"""lm-weather on a real hub and nodes, under secure sums."""

import json
from functools import partial

import pytest
from deployment.rig import ThreadedDeployment
from stations import make_stations, write_csv_files

import skerry
from skerry.config import Job
from skerry.config.language import BACKBONES_ENV_VAR
from skerry.node.policy import Policy, PolicyViolationError
from skerry.pipeline.experiment import run_experiment


def test_deployment_matches_simulation_and_sends_four_bytes_per_weight(
    small_job_settings, tmp_path, monkeypatch
):
    monkeypatch.setenv(BACKBONES_ENV_VAR, str(small_job_settings["backbone"].parents[1]))
    directory = write_csv_files(make_stations(hours=500), tmp_path / "data")
    simulated = skerry.run(directory, **small_job_settings | {"backbone": "acme/tiny"})
    expected, job = simulated.findings.run_result, simulated.job.replace(data=())
    with ThreadedDeployment(tmp_path, owners="") as rig:
        for path in directory.iterdir():
            rig.add_node(path.stem, path)
        rig.program = partial(run_experiment, job)
        result = rig.wait_for_result(rig.client.submit(job))

        for backbone in ("acme/other", "../acme/tiny", str(small_job_settings["backbone"])):
            with pytest.raises(skerry.SkerryError, match=r"own copy|cannot name a path"):
                rig.client.submit(job.replace(backbone=backbone))

    assert result.run_result.scores["rmse"] == pytest.approx(expected.scores["rmse"][:4], abs=1e-5)
    assert all("lora" in name for name in result.pipeline.model.weights)
    lines = (tmp_path / "owner-0" / "record.jsonl").read_text().splitlines()
    update_bytes = [
        entry["bytes"] for entry in map(json.loads, lines) if "updates" in json.dumps(entry)
    ]
    expected_bytes = (
        4 * simulated.summary["shared_parameters"] * result.run_result.traffic.round_count
    )
    assert expected_bytes < sum(update_bytes) < 1.1 * expected_bytes


def test_node_policy_rejects_unlisted_backbone():
    with pytest.raises(PolicyViolationError, match="download only openai-community/gpt2"):
        Policy().validate_job(Job.of(model="lm-weather", backbone="acme/huge"), 3)
