"""A hub whose run directories were removed or damaged by hand."""

import shutil

import pytest
from deployment.released_hub import execute_sql, open_http_client, start_sample_hub, unpack_sample
from deployment.rig import ThreadedDeployment, wait_until

from skerry.errors import SkerryError


@pytest.mark.parametrize("problem", ["missing", "damaged"])
def test_every_reader_of_a_lost_outcome_names_the_file(tmp_path, problem):
    runs = unpack_sample(tmp_path)
    done, directory = runs["done"], tmp_path / "hub" / "runs"
    shutil.copytree(directory, tmp_path / "backup")
    if problem == "missing":
        shutil.rmtree(directory)
    for path in [*directory.glob("*/outcome.safetensors"), *directory.glob("*/reference.json")]:
        path.write_bytes(path.read_bytes()[:20])
    execute_sql(tmp_path, "UPDATE runs SET closed = 0 WHERE id = ?", done)
    with start_sample_hub(tmp_path) as cluster:
        http = open_http_client(tmp_path / "hub")
        expected_statuses = {
            f"GET /v1/runs/{done}/outcome": 409,
            "GET /v1/models/temp": 409,
            "POST /v1/models/temp/predict": 409,
            f"GET /runs/{done}/report": 409,
            f"GET /runs/{done}": 200,
            "GET /models/temp": 200,
        }
        for route, status in expected_statuses.items():
            response = http.request(*route.split())
            assert response.status_code == status, route
            assert f"is {problem}: runs/{done}/outcome.safetensors" in response.text, route
        for path in "/v1/models", "/v1/usage", "/v1/competitions", "/models", "/runs", "/usage":
            assert http.get(path).status_code == 200, path
        for path in "/v1/reference", "/reference":
            assert "reference.json is missing or damaged" in http.get(path).text

        wait_until(lambda: f"Closing run {done} without" in (tmp_path / "hub.log").read_text(), 10)
        assert cluster.client.progress(done).reason == ""
        if problem == "missing":
            cluster.client.cancel(runs["waiting"])
            cluster.client.resume(runs["paused"])
            for run in runs["running"], runs["paused"]:
                wait_until(lambda run=run: cluster.client.progress(run).status == "failed", 10)
                assert f"runs/{run}" in cluster.client.progress(run).reason

        shutil.copytree(tmp_path / "backup", directory, dirs_exist_ok=True)
        assert cluster.client.result(done).scores.height
        assert "reference" in [version.name for version in cluster.client.models.versions()]
    assert "Traceback" not in (tmp_path / "hub.log").read_text()


def test_removing_all_run_directories_fails_only_the_run_in_training(tmp_path):
    def remove_directories(federation):
        shutil.rmtree(tmp_path / "hub" / "runs")
        return {}

    with ThreadedDeployment(tmp_path) as rig:
        run = rig.submit_program(remove_directories)
        wait_until(lambda: rig.get_status(run) == "failed", 30)
        with pytest.raises(SkerryError, match=f"runs/{run}, with this run's checkpoints"):
            rig.wait_for_result(run)
        assert rig.run_program(lambda _: {"x": 1})["x"] == 1
