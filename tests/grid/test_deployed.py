"""A grid on a real hub under secure sums, with three nodes that each hold one band."""

from functools import partial

import pytest
from deployment.rig import ThreadedDeployment, wait_until
from grid import fields
from grid.runs import SMALL_GRID_SETTINGS, run_grid_job

from skerry.config import Job
from skerry.node.approvals import ApprovalRequest
from skerry.pipeline.experiment import run_experiment
from skerry.protocol.jobs import parse_remote_job


@pytest.mark.parametrize("public", [False, True])
def test_three_bands_on_a_hub_match_the_simulation(public, tmp_path, monkeypatch):
    data = fields.make_weather_dataset(("msl", "z"), steps=60, static=True)
    global_path = fields.write_weather_dataset(tmp_path / "public" / "weather.nc", data)
    monkeypatch.setenv("SKERRY_PUBLIC", str(global_path.parent))
    settings = SMALL_GRID_SETTINGS | {"rounds": 2, "refit": True}
    settings |= {"public_fields": True, "pretrain": "public:weather.nc"} if public else {}
    simulated = run_grid_job(global_path, **settings).findings.run_result

    with ThreadedDeployment(tmp_path, owners="") as rig:
        for name, band in fields.split_latitude_bands(data).items():
            own_path = fields.write_weather_dataset(tmp_path / f"{name}-files" / "own.nc", band)
            if public:
                fields.write_weather_dataset(own_path.with_name("public.nc"), data)
            rig.add_node(name, own_path.parent)
        rig.program = lambda hub: run_experiment(
            parse_remote_job(rig.hub.database.find_run(run_id).job), hub
        )
        run_id = rig.client.submit(Job.of(**settings))
        request = wait_until(partial(ApprovalRequest.find_by_run, tmp_path / "north", run_id))
        assert request.approved is None, "a standing approval must not cover this"
        assert "single owner of 100% of your cells" in " ".join(request.concerns)
        deployed = rig.wait_for_result(rig.approve_run(run_id)).run_result

    # A node has only its own cells to start from, unless the fields are public.
    simulated_settings = {name: name for name in ("naive", "climatology", "alone", "federated-own")}
    simulated_settings["federated"] = "federated" if public else "federated-own"
    for setting, simulated_setting in simulated_settings.items():
        for metric, scores in deployed.scores.items():
            expected = simulated.scores[metric][simulated.settings.index(simulated_setting)]
            assert scores[deployed.settings.index(setting)] == pytest.approx(
                expected, 1e-5, nan_ok=True
            )
