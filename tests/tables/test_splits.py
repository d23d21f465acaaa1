"""Tabular splits, and the isolation of the test set from training."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables.farms import (
    get_notes,
    get_score,
    get_statistics,
    join_predictions,
    make_farm,
    make_farms,
    run_classification,
    run_regression,
    update_columns,
)

from skerry import Job, SkerryError
from skerry.storage.serialization import pack_state
from skerry.tasks.tables import splits
from skerry.tasks.tables.records import TabularSplit


def test_dated_rows_are_split_at_one_time_for_all_owners():
    data = make_farms() | {"early": make_farm(5, weeks=12)}
    run = run_regression(data)
    test_rows = join_predictions(run, data)
    assert test_rows["date"].min() == date(2022, 6, 20)
    assert test_rows.height == 3 * 10 * 6
    assert run.verdicts.filter(owner="early")["verdict"].item() == "not tested"
    assert "share dates" not in get_notes(run)


def test_an_owner_with_only_test_rows_is_not_compared():
    late = make_farm(5).filter(pl.col("date") >= date(2022, 6, 20))
    run = run_regression(make_farms() | {"late": late})
    assert run.scores.filter(owner="late", setting="alone").is_empty()
    assert run.verdicts.filter(owner="late").row(0)[2:] == ("not compared", None, None, None)
    assert get_score(run, "rmse", owner="late") < 0.7


def test_a_late_owner_splits_its_own_rows_from_before_the_test():
    late = make_farm(5, cages=30).filter(pl.col("date") >= date(2022, 5, 30))
    data = make_farms() | {"late": late}
    run = run_regression(data)
    assert run.findings.owner_results["late"].row_counts["test"] == 180
    assert get_score(run, "rmse", "alone", "late") < 0.65
    assert run.verdicts.filter(owner="late")["verdict"].item() != "better"


def test_folds_without_a_local_model_are_scored_for_no_setting():
    data = make_farms() | {"late": make_farm(5).filter(pl.col("date") >= date(2022, 5, 2))}
    run = run_regression(data, folds=3)
    late = join_predictions(run, data).filter(owner="late")
    assert late["date"].min() > date(2022, 5, 9) and not late["alone"].has_nulls()
    assert get_score(run, "rmse", "alone", "late") < 1


def test_folds_split_dated_rows_by_time():
    run = run_regression(make_farms(), folds=2)
    assert get_statistics(run).split.method == "time" and "share dates" not in get_notes(run)


@pytest.mark.parametrize("settings", [{"folds": 5, "split": "time"}, {}])
def test_a_day_counter_at_a_late_owner_is_no_unit_mismatch(settings):
    days = (pl.col("date") - date(2022, 1, 3)).dt.total_days()
    late = make_farm(5).filter(pl.col("date") >= date(2022, 3, 28))
    data = update_columns(make_farms(), age=days) | {"late": late.with_columns(age=days + 900)}
    assert "age" in run_regression(data, **settings).job.inputs


def test_folds_test_every_row_once_and_report_shared_dates():
    run = run_regression(make_farms(), folds=5, split="site")
    assert run.predictions.select("owner", "row").n_unique() == run.predictions.height == 900
    assert "share dates" in get_notes(run)


@given(st.integers(1, 40), st.integers(2, 7), st.integers(0, 99))
def test_site_split_keeps_groups_intact_and_balances_folds(site_count, fold_count, seed):
    job, rng = Job(folds=fold_count), np.random.default_rng(seed)
    groups = np.repeat(rng.integers(2**48, size=site_count), 3)
    split = TabularSplit(method="site")
    codes = np.array(
        [splits.assign_splits(None, groups, job, split, fold) for fold in range(fold_count)]
    )
    by_site = codes.reshape(fold_count, site_count, 3)
    assert (by_site == by_site[..., :1]).all()
    is_test = by_site[..., 0] == splits.TEST
    assert (is_test.sum(0) == 1).all()
    assert np.ptp(is_test.sum(1)) <= 1
    assert site_count == 1 or (codes == splits.TRAIN).any(1).all()


def test_folds_in_time_train_on_the_past_only():
    data = make_farms()
    altered_loss = (
        pl.when(pl.col("date") >= date(2022, 6, 20)).then(-pl.col("loss")).otherwise("loss")
    )
    runs = [
        run_regression(frames, folds=3, split="time")
        for frames in (data, update_columns(data, loss=altered_loss))
    ]
    before, after = (
        join_predictions(run, data).filter(pl.col("date") < date(2022, 6, 20)) for run in runs
    )
    assert before.height > 200
    assert before["federated"].equals(after["federated"])


@pytest.mark.parametrize("settings", [{}, {"task": "classify", "threshold": "median"}])
def test_test_rows_leave_the_model_unchanged(settings):
    is_test = pl.col("date") >= date(2022, 6, 20)
    altered = update_columns(
        make_farms(),
        loss=pl.when(is_test).then(pl.col("loss") * 2).otherwise("loss"),
        temp=pl.when(is_test).then(pl.col("temp") + 5).otherwise("temp"),
        method=pl.when(is_test).then(pl.lit("laser")).otherwise("method"),
    )
    first, second = (
        run_regression(frames, refit=False, **settings).predictor.pipeline
        for frames in (make_farms(), altered)
    )
    assert pack_state({"pipeline": first}) == pack_state({"pipeline": second})


def test_the_median_is_that_of_training_and_validation_rows():
    data = make_farms()
    non_test_rows = pl.concat(data.values()).filter(pl.col("date") < date(2022, 6, 20))
    statistics = get_statistics(run_classification(data, threshold="median"))
    assert statistics.thresholds == (pytest.approx(non_test_rows["loss"].median(), rel=1e-12),)


def test_without_dates_sites_are_held_out():
    data = {name: frame.drop("date") for name, frame in make_farms().items()}
    assert set(run_regression(data).predictions.group_by("owner", "site").len()["len"]) == {30}


@pytest.mark.parametrize("shape", [{"cages": 2, "weeks": 60}, {"cages": 60, "weeks": 2}])
def test_models_are_tuned_even_with_only_two_sites_or_dates(shape):
    run = run_regression(make_farms(**shape), split="site" if shape["cages"] == 2 else "time")
    assert max(get_score(run, "rmse", setting) for setting in ("alone", "federated")) < 0.65


def test_duplicate_rows_share_a_split():
    data = {
        name: pl.concat([frame.drop("date", "cage")] * 2) for name, frame in make_farms().items()
    }
    run = run_regression(data)
    assert set(run.predictions.group_by("owner", "observed").len()["len"]) == {2}
    assert "Split by row" in get_notes(run)


def test_outlying_date_does_not_empty_the_training_period():
    data = make_farms()
    data["a"][0, "date"] = date(1922, 1, 3)
    assert 150 <= run_regression(data).predictions.height <= 220


def test_configured_boundaries_are_used_or_rejected():
    data = make_farms()
    run = run_regression(data, test_from="2022-05-02")
    assert join_predictions(run, data)["date"].min() == date(2022, 5, 2)
    with pytest.raises(SkerryError, match="The rows run from 2022-01-03 to 2022-07-25"):
        run_regression(data, test_from="2030-01-01")
