"""Series networks in whole jobs, on synthetic stations."""

import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from deployment.rig import ThreadedDeployment
from stations import make_stations, write_csv_files

import skerry
from skerry.config.model_registry import MODELS
from skerry.pipeline import job_resolution
from skerry.pipeline.experiment import run_experiment

NAMES = [name for name, spec in MODELS.items() if ".series." in spec.class_path]
SMALL_JOB = {"target": "temp", "horizon": 6, "lookback": 24, "rounds": 2, "finetune": 1}
STUDY = Path(__file__).parents[2] / "examples/series-models/study.py"


def make_sine_data(period):
    """Return sine waves unrelated to the calendar, with a different level for each owner."""
    return {
        name: frame.select("time", temp=50 * i + (2 * np.pi * pl.int_range(400) / period).sin())
        for i, (name, frame) in enumerate(make_stations(2, hours=400).items())
    }


@pytest.mark.parametrize(
    ("task", "period", "max_error_ratio"),
    [({"horizon": 5}, 10, 0.5), ({"task": "impute", "hide": 0.2}, 5, 0.7)],
    ids=["forecast", "impute"],
)
def test_every_series_model_learns_periodic_signal(task, period, max_error_ratio):
    training = {"rounds": 3, "local_steps": 60, "lr": 0.01, "averaging": 0, "finetune": 0}
    common = {"target": "temp", "lookback": 16, "same_units": True, "owners": 1, "batch_size": 16}
    table = skerry.compare(
        make_sine_data(period), vary={"model": NAMES}, baselines=False, **task, **training, **common
    ).table
    naive = table.filter(setting="naive")["test_rmse"].item()
    errors = dict(table.filter(setting="federated").select("model", "test_rmse").rows())
    assert {
        name: error / naive for name, error in errors.items() if error > max_error_ratio * naive
    } == {}
    assert sorted(errors) == sorted(NAMES)


def test_saved_blend_reproduces_scored_predictions_from_history(tmp_path):
    data, job = (
        make_stations(2, hours=400),
        SMALL_JOB | {"model": "linear,informer", "method": "scaffold"},
    )
    run = skerry.run(data, **job, refit=False, predictions=True, out=tmp_path)
    scored = run.predictions.filter(owner="owner-1")
    origin = scored["origin"][len(scored) // 2]
    history = {"owner-1": data["owner-1"].filter(pl.col("time") <= origin)}
    joined = skerry.load(tmp_path).predict(history).join(scored, on=["origin", "time"])
    assert len(joined) >= 5
    assert run.predictor.pipeline.model.members["informer"].best_round
    np.testing.assert_allclose(joined["predicted"], joined["federated"], atol=1e-3)


def test_windows_end_at_origin_and_include_observed_mask():
    data = make_stations(1, hours=400, gaps=0.2)
    job = skerry.Job.of(**SMALL_JOB, model="itransformer")
    fitted = skerry.run(data, job, rounds=1, refit=False)
    job, preprocessor, frame = fitted.job, fitted.predictor.pipeline.preprocessor, data["owner-0"]
    table = job_resolution.read_job_dataset(job, data).tables["owner-0"]
    examples = job_resolution.create_owner_dataset(job, table).build_examples(preprocessor)["test"]
    window = examples.get_windows(slice(3, 4))[0]
    first_tick = examples.windows.panel.tick_range[0]
    last = int(examples.windows.panel.get_ticks(examples.windows.origins[3:4])[0] - first_tick)
    temp = frame["temp"][last - 23 : last + 1], frame["temp"].forward_fill()[last - 23 : last + 1]
    assert window.shape == (24, 2 * 4 + 5)
    assert window[:, 4].tolist() == temp[0].is_not_null().to_list()
    changes = (window[:, 0] - window[-1, 0]) * preprocessor.target_units
    np.testing.assert_allclose(changes, temp[1] - temp[1][-1], atol=1e-4)
    assert window[:, 9].tolist() == frame["time"][last - 23 : last + 1].dt.hour().to_list()
    assert not window[:, 10:].any(), "the training data covers no week or year twice"


def test_deployment_scores_match_simulation(tmp_path):
    with ThreadedDeployment(tmp_path) as rig:
        data = {name: tmp_path / f"{name}.csv" for name in rig.nodes}
        settings = SMALL_JOB | {"target": "level", "model": "patchtst", "local_steps": 2}
        simulated = skerry.run(data, **settings, refit=False)
        job = simulated.job
        result = rig.run_program(
            lambda federation: run_experiment(job, federation), **job.model_dump()
        )
    expected = simulated.findings.run_result.scores["rmse"][:4]
    np.testing.assert_allclose(result.run_result.scores["rmse"], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "dlinear", "inputs": "cloud"}, "only the past of each target"),
        ({"model": "dlinear", "width": 8}, "Leave out --width"),
        ({"model": "mlp", "size": "tiny"}, "Leave out --size"),
        ({"model": "lightts", "rolling": 5}, "Leave out --rolling"),
        ({"model": "reformer", "task": "regress", "horizon": None, "lookback": None}, "series"),
        ({"model": "patchtst", "width": 4096, "layers": 96}, "the most is 200,000,000"),
    ],
)
def test_unused_settings_and_oversized_models_are_rejected(settings, message):
    with pytest.raises(skerry.SkerryError, match=message):
        skerry.run(make_stations(1, hours=300), **SMALL_JOB | settings)


def test_every_job_of_the_study_is_valid():
    pytest.importorskip("transformers")
    study = runpy.run_path(str(STUDY))
    for size in study["SIZES"].values():
        for *_, job, variants in study["iterate_comparisons"](size, [Path("a.csv")]):
            for settings in variants.values():
                if settings["model"] != "default":
                    job_resolution.validate_job(skerry.Job.of(**job | settings))


def test_study_writes_tables_and_skips_finished_runs(tmp_path, capsys):
    study = runpy.run_path(str(STUDY))
    study["SIZED"].clear()
    study["SIZES"]["small"] |= {"horizons": [3], "training": {"rounds": 1}}
    del study["PLAIN"]["default"]
    data = write_csv_files(make_stations(2, hours=400), tmp_path / "data")
    arguments = [data, "--targets", "temp", "--only", "forecast-3-h/plain", "--out", tmp_path]
    for is_first_run in (True, False):
        study["main"](list(map(str, arguments)))
        assert ("Training" in capsys.readouterr().out) == is_first_run
    results = pl.read_csv(tmp_path / "small/results.csv")
    assert results["name"].to_list() == ["naive", "linear", "linear, targets only", "dlinear"]
    assert f"| {2 * 192 * 3 + 3:,} |" in (tmp_path / "small/tables.md").read_text()
