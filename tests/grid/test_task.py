"""End-to-end runs on synthetic weather."""

import numpy as np
import polars as pl
import pytest
from grid import fields
from grid.runs import (
    SMALL_GRID_SETTINGS,
    create_grid_federation,
    get_scores_by_lead,
    resolve_grid_job,
    run_grid_job,
)
from namespaces import isolate_network

import skerry
from skerry import SkerryError
from skerry.pipeline.fitting import prepare_experiment
from skerry.report.page import render_report
from skerry.training.learner import Learner

DATA = fields.make_weather_dataset(("msl", "t2m"), steps=60)


def flatten_weights(model):
    return np.concatenate([tensor.ravel() for tensor in model.weights.values()])


def test_a_horizon_and_gridded_files_are_enough(tmp_path):
    path = fields.write_weather_dataset(tmp_path / "weather.nc", DATA)
    settings = {"size": "tiny", "rounds": 3, "local_steps": 10, "lr": 0.01}
    run = skerry.run(path, target="msl", horizon="1d", out=tmp_path / "run", **settings)
    assert (run.job.task, run.job.model, run.job.method) == (
        "grid",
        "fourcastnet",
        "scaffold",
    )
    for setting in ("alone", "federated-own", "federated", "pooled"):
        assert (get_scores_by_lead(run, setting) < 0.8 * get_scores_by_lead(run, "naive")).all()
    assert np.shape(run.findings.run_result.skill_curves["federated"]) == (3, 1)
    assert set(run.verdicts["owner"]) == {"north", "tropics", "south"}
    assert skerry.load(tmp_path / "run").scores.equals(run.scores)
    saved = skerry.Job.read(tmp_path / "run" / "job.toml")
    assert (saved.domain, saved.rounds, saved.batch_size) == (run.job.domain, 3, 1)


def test_test_values_leave_the_model_unchanged_and_pooled_takes_as_many_updates(monkeypatch):
    heights, compute_gradients = [], Learner.compute_gradients
    monkeypatch.setattr(
        Learner,
        "compute_gradients",
        lambda self, x, *y: heights.append(x.shape[2]) or compute_gradients(self, x, *y),
    )
    first = run_grid_job(DATA, rounds=2)
    # The tropics have 3 rows, and train both together and alone.
    assert heights.count(13) == heights.count(3) / 2 == 4
    second = run_grid_job(DATA.where(DATA.time < DATA.time[48], DATA * 1.01), rounds=2)
    weights, second_weights = (
        flatten_weights(run.predictor.pipeline.model) for run in (first, second)
    )
    assert weights.any() and (weights == second_weights).all()
    assert (get_scores_by_lead(first, "federated") != get_scores_by_lead(second, "federated")).all()


def test_only_the_federated_setting_reads_other_owners_cells():
    first = run_grid_job(DATA)
    second = run_grid_job(
        DATA.where((DATA.time < DATA.time[48]) | (DATA.latitude > 20), DATA * 1.01)
    )
    for setting, is_equal in {"alone": True, "federated-own": True, "federated": False}.items():
        before, after = (get_scores_by_lead(run, setting, owner="north") for run in (first, second))
        assert (before == after).all() == is_equal


def test_gaps_and_an_owner_that_starts_late_are_scored_on_what_was_observed():
    is_missing = np.random.default_rng(0).random(DATA["msl"].shape) < 0.1
    bands = fields.split_latitude_bands(DATA.where(~is_missing & (DATA.longitude > 40).values))
    run = run_grid_job(bands | {"south": bands["south"].isel(time=slice(45, None))})
    assert np.isfinite(get_scores_by_lead(run, "federated", owner="south")).all()
    assert set(run.scores.filter(setting="alone")["owner"]) == {"north", "tropics"}
    assert run.verdicts.filter(owner="south")["verdict"].unique().to_list() == ["not compared"]
    assert "not compared" in render_report(run.findings)
    assert len(get_scores_by_lead(run, "federated", "acc")) == 4


def test_pretraining_initializes_every_setting_and_reads_no_later_steps(tmp_path):
    public = fields.make_weather_dataset(("msl", "t2m"), steps=110, start="2019-12-20")
    later = public.where(public.time < DATA.time[42], 0)
    paths = [
        fields.write_weather_dataset(tmp_path / f"{i}.nc", dataset)
        for i, dataset in enumerate([public, later])
    ]
    settings = {"pretrain_rounds": 2, "local_steps": 12, "lr": 0.01}
    setups = (
        prepare_experiment(*resolve_grid_job(DATA, pretrain=path, **settings)) for path in paths
    )
    first, second = (flatten_weights(setup.pretrained_model) for setup in setups)
    assert (first == second).all()

    run = run_grid_job(DATA, pretrain=paths[0], **settings, server_lr=1e-9)
    for setting in ("alone", "federated", "pooled"):
        assert get_scores_by_lead(run, setting)[0] < 0.8 * get_scores_by_lead(run, "naive")[0]
    with pytest.raises(SkerryError, match="too few steps from before"):
        create_grid_federation(
            DATA,
            pretrain=fields.write_weather_dataset(
                tmp_path / "late.nc", public.isel(time=slice(88, 110))
            ),
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "fedsvrg", "participation": 0.75, "regions": "bands,arctic"},
        {"method": "ditto+fedadam", "finetune": 1, "refit": True},
        {"method": "round-robin", "public_fields": True, "contribution": True},
        {"method": "fedkd", "beside": "trimmed-mean", "model": "pangu"},
    ],
)
def test_other_methods_and_options_run(settings):
    run = run_grid_job(DATA.isel(time=slice(30)), horizon="6h", **settings)
    assert 0 < get_scores_by_lead(run, "federated")[0] != get_scores_by_lead(run, "naive")[0]


def test_compare_matches_a_run_overall_and_by_region():
    common = {k: v for k, v in SMALL_GRID_SETTINGS.items() if k != "refit"}
    compared = skerry.compare(DATA, vary={"method": ["fedavg", "scaffold"]}, **common)
    run = run_grid_job(DATA, method=compared.best.method)
    trials = compared.trials.filter(variant=f"method={compared.best.method}", part="test")
    overall = run.scores.filter(pl.col("lead").is_null(), metric="rmse")
    for setting in ("naive", "alone", "federated", "pooled"):
        for owner, metric in {"all": "rmse", "tropics": "rmse_in_tropics"}.items():
            assert trials.filter(setting=setting, metric=metric)["value"].item() == pytest.approx(
                overall.filter(setting=setting, owner=owner)["value"].item(), 1e-5
            )


def test_a_cluster_gives_the_same_scores(tmp_path):
    distributed = pytest.importorskip("distributed")
    path = fields.write_weather_dataset(tmp_path / "weather.zarr", DATA)
    cluster_options = {
        "processes": False,
        "n_workers": 2,
        "dashboard_address": None,
        "host": "127.0.0.1",
    }
    with isolate_network(), distributed.Client(protocol="tcp", **cluster_options) as client:
        run = run_grid_job(path, cluster=client.scheduler.address)
    local = run_grid_job(path)
    for setting in ("alone", "federated-own", "federated"):
        assert get_scores_by_lead(run, setting) == pytest.approx(
            get_scores_by_lead(local, setting), 1e-6
        )


def test_a_monthly_grid_is_forecast_by_calendar_months():
    weather = fields.make_weather_dataset(steps=60, degrees=45)
    months = np.arange("2001-01", "2006-03", dtype="M8[M]").astype("M8[s]")
    weather = weather.assign_coords(time=months[:60] + np.timedelta64(14, "D"))
    run = run_grid_job(weather, horizon="2mo", regions="all_cells=-90:90", swap=0)
    assert run.job.every == "1mo"
    assert np.array_equal(run.predict(weather.isel(time=slice(-3, None))).time, months[60:])
