"""Comparisons, on synthetic stations."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
from stations import make_station, make_stations, write_csv_files

import skerry
from skerry import SkerryError
from skerry.pipeline import backend_selection, job_resolution, trial_scores, variants
from skerry.pipeline import compare as compare_module

JOB = {"target": "temp", "horizon": "3h", "lookback": "1d", "model": "linear"}
MLP = JOB | {"model": "mlp", "rounds": 4, "finetune": 0, "local_steps": 4}
OWNERS = make_stations(4, hours=700)


def get_ranked_rows(comparison):
    return comparison.table.drop_nulls("rank")


def record_calls(monkeypatch, namespace, name):
    """Wrap `namespace.name`, and return the list that receives each call's arguments."""
    calls, original = [], getattr(namespace, name)
    monkeypatch.setattr(namespace, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_scores_are_those_of_a_run_over_all_cells():
    comparison = skerry.compare(OWNERS, vary={"lookback": ["4h", "2d"], "owners": [None, 2]}, **JOB)
    table = get_ranked_rows(comparison)
    assert table["group"].to_list() == [1] * 4
    assert table["valid_rmse"].is_sorted()
    assert table["valid_rmse"].n_unique() == 4

    predictions = skerry.run(OWNERS, comparison.best, predictions=True).predictions
    best = comparison.table.filter(variant=table["variant"][0])
    assert best["setting"].to_list() == ["federated", "naive", "alone", "pooled"]
    for row in best.rows(named=True):
        errors = (predictions[row["setting"]] - predictions["observed"]).to_numpy()
        # A run also mixes these two settings with the owner's other models.
        tolerance = 0.02 if row["setting"] in ("federated", "alone") else 1e-5
        assert row["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), tolerance)
        assert row["test_mae"] == pytest.approx(np.mean(abs(errors)), tolerance)


@pytest.mark.parametrize("task", [{}, {"task": "regress", "horizon": None, "lookback": None}])
def test_test_values_do_not_affect_the_ranking(task):
    is_test_row = pl.int_range(pl.len()) > 0.81 * 700
    changed = {
        name: frame.with_columns(temp=pl.col("temp") + 3 * is_test_row)
        for name, frame in OWNERS.items()
    }
    vary = {"inputs": ["cloud", "wind_dir"]}
    original, perturbed = (
        get_ranked_rows(skerry.compare(source, vary=vary, baselines=False, **JOB | task))
        for source in (OWNERS, changed)
    )
    assert original["valid_rmse"].to_list() == perturbed["valid_rmse"].to_list()
    assert original["test_rmse"][0] != perturbed["test_rmse"][0]


def test_classes_are_ranked_by_brier_score_over_folds():
    job = {"task": "classify", "target": "temp", "threshold": "median", "model": "linear"}
    vary = [{"model": "trees", "trees": 1}, {"model": "linear"}]
    comparison = skerry.compare(
        OWNERS, vary=vary, folds=2, split="row", seeds=2, baselines=False, **job
    )
    assert get_ranked_rows(comparison)["model"].to_list() == ["linear", "trees"]
    assert get_ranked_rows(comparison)["valid_brier"].is_sorted()
    assert get_ranked_rows(comparison)["test_auc"][0] > get_ranked_rows(comparison)["test_auc"][1]


def test_variants_scored_on_other_cells_are_ranked_separately():
    vary = {"horizon": ["1h", "6h"], "outliers": [None, 1.5]}
    table = get_ranked_rows(skerry.compare(OWNERS, vary=vary, baselines=False, **JOB))
    assert table.select("group", "horizon", "rank").rows() == [
        (1, "1h", 1),
        (1, "1h", 2),
        (2, "6h", 1),
        (2, "6h", 2),
    ]


def test_curves_are_in_the_datas_units_and_end_at_the_costs():
    vary = [{"model": ["linear", "trees"]}, {"method": ["fedavg", "scaffold", "median"]}]
    comparison = skerry.compare(OWNERS, vary=vary, baselines=False, **MLP, trees=10)
    assert len(get_ranked_rows(comparison)) == 5
    for row in get_ranked_rows(comparison).rows(named=True):
        curve = comparison.curves.filter(variant=row["variant"])
        assert curve["valid"].min() == pytest.approx(row["valid_rmse"], 0.05)
        assert curve["valid"][0] >= curve["valid"][-1]
        assert curve["rounds"][-1] == row["rounds"]
        assert curve["bytes"][-1] == pytest.approx(row["bytes"], 0.01)
        assert curve["bytes"].is_sorted() and curve["seconds"].is_sorted()
    byte_counts = dict(get_ranked_rows(comparison).select("variant", "bytes").rows())
    assert byte_counts["method=scaffold"] > 1.3 * byte_counts["method=fedavg"]


def test_work_that_variants_share_is_done_once(monkeypatch):
    read_calls = record_calls(monkeypatch, backend_selection, "read_job_dataset")
    dataset_calls = record_calls(monkeypatch, job_resolution, "create_owner_dataset")
    local_fit_calls = record_calls(monkeypatch, trial_scores, "fit_local_model")
    comparison = skerry.compare(OWNERS, vary={"method": ["fedavg", "fedprox"]}, seeds=2, **MLP)
    assert (len(read_calls), len(dataset_calls)) == (1, len(OWNERS))
    assert len(local_fit_calls) == 2 * len(OWNERS), "for the best variant only"
    assert set(comparison.trials["seed"]) == {0, 1}
    assert get_ranked_rows(comparison)["valid_sd"].min() > 0


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"method": ["fedavg", "fedavgg"]}, "method=fedavgg: Networks have no method"),
        ({"method": ["fedavg", "krum"]}, "method=krum: To withstand 1 bad owner"),
        ({"lookback": ["1d", "1y"]}, "lookback=1y: "),
        ({"owners": [2, 5]}, "owners=5: The data has 4 sites"),
        ({"lr": [0.1, -1]}, "lr=-1: Bad lr"),
        ({"metod": ["fedavg"]}, "Did you mean 'method'"),
        ({"out": ["a", "b"]}, "cannot be varied"),
        ({"lr": []}, "Give some values"),
        ({}, "Name the settings"),
        ({"lr": range(1, 200), "pull": range(1, 200)}, "the most is 10,000"),
    ],
)
def test_an_invalid_variant_is_named_before_any_training(vary, message, monkeypatch, tmp_path):
    from skerry.training.trainer import FederatedTrainer

    round_calls = record_calls(monkeypatch, FederatedTrainer, "run_round")
    with pytest.raises(SkerryError, match=message):
        skerry.compare(OWNERS, vary=vary, out=tmp_path / "out", **MLP)
    assert not round_calls
    assert not (tmp_path / "out").exists()


def test_a_setting_that_the_job_needs_may_come_from_the_variants():
    privacy_settings = {"privacy": "owner", "valid_from": "2024-01-21", "test_from": "2024-01-24"}
    privacy_settings |= {"bounds": {"temp": (-10, 30)}, "baselines": False}
    comparison = skerry.compare(OWNERS, vary={"epsilon": [0.1, 50]}, **privacy_settings, **MLP)
    assert get_ranked_rows(comparison)["epsilon"].to_list() == ["50", "0.1"]


def test_a_variant_that_diverges_does_not_abort_the_others(tmp_path):
    vary = {"lr": [1e12, 0.01]}
    comparison = skerry.compare(
        OWNERS, vary=vary, optimizer="sgd", baselines=False, out=tmp_path, **MLP
    )
    assert get_ranked_rows(comparison)["lr"].to_list() == ["0.01"]
    assert "not finite" in comparison.table["failed"][-1]
    assert "</b> failed." in (tmp_path / "report.html").read_text()


def test_a_comparison_resumes_and_never_overwrites_silently(monkeypatch, tmp_path):
    from skerry.training.trainer import FederatedTrainer

    arguments = {"vary": {"method": ["fedavg", "scaffold"]}, "baselines": False, **MLP}
    uninterrupted = skerry.compare(OWNERS, **arguments)

    def raise_interrupt(event):
        if "2 of 2" in event.phase and (event.completed_rounds, event.max_rounds) == (3, 4):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            compare_module, "show_progress", contextmanager(lambda: (yield raise_interrupt))
        )
        skerry.compare(OWNERS, out=tmp_path, **arguments)
    with pytest.raises(SkerryError, match="interrupted run of other settings"):
        skerry.compare(OWNERS, out=tmp_path, seeds=2, **arguments)
    round_calls = record_calls(monkeypatch, FederatedTrainer, "run_round")
    resumed = skerry.compare(OWNERS, out=tmp_path, **arguments)
    assert len(round_calls) == 1
    assert resumed.table.drop("seconds").equals(uninterrupted.table.drop("seconds"))
    assert resumed.curves.drop("seconds").equals(uninterrupted.curves.drop("seconds"))
    with pytest.raises(SkerryError, match="add --overwrite"):
        skerry.compare(OWNERS, out=tmp_path, **arguments)


def test_the_command_writes_a_report_and_a_job_that_runs(tmp_path):
    target = "=<b>temp"
    write_csv_files(
        {name: frame.rename({"temp": target}) for name, frame in OWNERS.items()}, tmp_path / "data"
    )
    command = [sys.executable, "-m", "skerry", "compare", "data", f"--target={target}"]
    command += ["--horizon", "3h", "--model", "linear", "--out", "out", "--seeds", "2"]
    command += ["--vary", "lookback=4h,default", "--vary", "rolling=3h,6h;none"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "lookback=default rolling=3h,6h" in process.stdout
    table = pl.read_csv(tmp_path / "out/comparison.csv")
    assert table["rank"].drop_nulls().to_list() == [1, 2, 3, 4]
    assert set(table["target"]) == {f"'{target}"}
    page = (tmp_path / "out/report.html").read_text()
    assert page.count('<svg class="chart"') == 3
    assert target not in page
    run = skerry.run(tmp_path / "out/job.toml", out=tmp_path / "run")
    assert (run.job.lookback == "4h") == (table["lookback"][0] == "4h")
    with pytest.raises(SkerryError, match="holds a run"):
        skerry.compare(OWNERS, vary={"seed": [1]}, out=tmp_path / "run", overwrite=True, **JOB)


@pytest.mark.parametrize("text", ["method", "method=", "method=a,,b"])
def test_a_bad_vary_is_explained(text):
    with pytest.raises(SkerryError, match="write it as"):
        variants.parse_parameter_grid([text])


def test_owners_are_made_of_whole_sites():
    two_sites = pl.concat([make_station(i, 500).with_columns(site=pl.lit(f"s{i}")) for i in (1, 2)])
    source = {
        "a": two_sites,
        "b": two_sites.drop("cloud"),
        "c": make_station(3, 500).with_columns(site=pl.lit("x")),
    }
    job = JOB | {"site": "site", "predictions": True, "min_owners": 2}
    before, after = (skerry.run(source, owners=count, **job).predictions for count in (None, 2))
    assert after.select("owner", "site").unique().sort(pl.all()).rows() == [
        ("group-1", "a/s1"),
        ("group-1", "a/s2"),
        ("group-1", "b/s1"),
        ("group-2", "b/s2"),
        ("group-2", "x"),
    ]
    assert after["observed"].equals(before["observed"])
    np.testing.assert_allclose(after["pooled"], before["pooled"], atol=1e-3)
