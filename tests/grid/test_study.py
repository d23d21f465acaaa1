"""The grid study's jobs, at a reduced size, on synthetic fields."""

import runpy
from pathlib import Path

import pytest
from grid import fields

import skerry

STUDY = Path(__file__).parents[2] / "examples/grid-study"
QUICK_SETTINGS = {"size": "tiny", "rounds": 1, "local_steps": 1, "batch_size": 1, "warmup": 0}
LONG_NAMES = {
    "t2m": "2m_temperature",
    "u10": "10m_u_component_of_wind",
    "v10": "10m_v_component_of_wind",
    "msl": "mean_sea_level_pressure",
    "z": "geopotential",
    "t": "temperature",
    "q": "specific_humidity",
    "u": "u_component_of_wind",
    "v": "v_component_of_wind",
}


def test_the_study_prints_its_four_comparisons(tmp_path, capsys):
    data = fields.write_weather_dataset(tmp_path / "msl.nc", steps=200, degrees=30, hours=24)
    job = skerry.Job.read(STUDY / "era5.toml").replace(**QUICK_SETTINGS, horizon="2d", stride=10)
    (tmp_path / "job.toml").write_text(job.to_toml())
    arguments = [tmp_path / "job.toml", data, "--seeds", 2, "--out", tmp_path / "out"]
    runpy.run_path(str(STUDY / "study.py"))["main"](list(map(str, arguments)))

    _, _, methods, pooling, swapping, regions = capsys.readouterr().out.split("## ")
    assert "| fedprox |" in methods and "| pooled |" in pooling and "rmse_swapped" in swapping
    assert "rmse_in_tropics" in regions
    rows = {line.split()[1]: line.split()[2:] for line in regions.splitlines() if "±" in line}
    assert set(rows) == {"alone", "federated-own", "federated", "pooled"}
    assert rows["federated-own"] != rows["federated"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_the_full_job_runs_on_a_store_laid_out_as_weatherbench(tmp_path):
    store = fields.make_weather_dataset(
        LONG_NAMES, steps=60, degrees=30, levels=(250, 500, 850), static=True
    )
    store = store.rename(LONG_NAMES | {"lsm": "land_sea_mask"})
    store["geopotential_at_surface"] = 3000 * store["land_sea_mask"]
    store["total_cloud_cover"] = store["2m_temperature"] / 400
    path = fields.write_weather_dataset(
        tmp_path / "era5.zarr", store.transpose(..., "longitude", "latitude")
    )
    dates = dict.fromkeys(["data_from", "data_until", "valid_from", "test_from"])
    job = skerry.Job.read(STUDY / "weatherbench2.toml")
    job = job.replace(
        **QUICK_SETTINGS, **dates, pretrain=path, pretrain_rounds=1, horizon="1d", refit=False
    )
    run = skerry.run(path, job=job)

    assert (len(run.job.domain.channels), len(run.job.domain.statics)) == (4 + 5 * 3, 2)
    assert set(run.scores["target"]) == set(job.target)
