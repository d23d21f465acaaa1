"""Rolling-origin backtests: their windows, their scores by period, and what each window sees."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import skerry
from skerry import SkerryError
from skerry.data.resampling import Frequency
from skerry.datasets.backtest_windows import compute_window_starts

WINDOW_STARTS = [datetime(2023, month, 1) for month in (2, 3, 4)]
JOB = {"target": "level", "horizon": 2, "lookback": 4, "model": "linear", "predictions": True}
BACKTEST = JOB | {"refit": False, "folds": 3, "test_from": WINDOW_STARTS[0]}


def make_gauges(owner_count=3):
    """Return two daily sites for each owner, from September 2022 to 1 May 2023."""
    times = pl.datetime_range(datetime(2022, 9, 1), datetime(2023, 5, 1), "1d", eager=True)

    def make_site(seed, site):
        noise = np.random.default_rng(seed).normal(size=len(times))
        level = 10 + np.convolve(noise, 0.8 ** np.arange(20))[: len(times)]
        return pl.DataFrame({"time": times, "site": site, "level": level})

    return {
        f"owner-{index}": pl.concat([make_site(index, "upper"), make_site(index + 50, "lower")])
        for index in range(owner_count)
    }


@pytest.fixture(scope="module")
def backtest():
    return skerry.run(make_gauges(), **BACKTEST)


@pytest.mark.parametrize(
    ("every", "start", "stop", "count", "expected"),
    [
        ("1h", "2013-01-01", "2013-12-31T01", 12, [f"2013-{month:02}" for month in range(2, 13)]),
        ("1d", "2013-01-20", "2013-07-20", 3, ["2013-04-01", "2013-06-01"]),
        ("1d", "2013-02-01", "2013-03-30", 2, ["2013-03-01"]),
        ("1h", "2013-01-01T05", "2013-01-10T05", 3, ["2013-01-04", "2013-01-07"]),
        ("1h", "2013-01-01T00", "2013-01-01T09", 3, ["2013-01-01T03", "2013-01-01T06"]),
        ("1mo", "2013-01", "2014-01", 3, ["2013-05", "2013-09"]),
    ],
)
def test_windows_start_on_months_or_days(every, start, stop, count, expected):
    frequency = Frequency.parse(every)
    ticks = frequency.to_ticks(np.array([start, *expected, stop], "datetime64[us]")).tolist()
    assert compute_window_starts(frequency, ticks[0], ticks[-1], count) == ticks[:-1]


def test_windows_score_each_cell_of_a_single_split_once(backtest):
    single = skerry.run(make_gauges(), **BACKTEST | {"folds": None})
    keys = ["owner", "site", "origin", "time", "observed"]
    assert_frame_equal(backtest.predictions[keys], single.predictions[keys])
    in_first_window = pl.col("origin") < WINDOW_STARTS[1]
    first, expected = (run.predictions.filter(in_first_window) for run in (backtest, single))
    assert first["federated"].to_numpy() == pytest.approx(expected["federated"].to_numpy())
    assert single.backtest_scores.is_empty()


def test_each_window_is_retrained_on_earlier_data_only(backtest):
    """Change March, apart from the days that the last window's lookback and errors read."""
    is_changed = pl.col("time").is_between(datetime(2023, 3, 3), datetime(2023, 3, 20))
    level = pl.when(is_changed).then(20 - pl.col("level")).otherwise("level").alias("level")
    frames = {name: frame.with_columns(level) for name, frame in make_gauges().items()}
    changed = skerry.run(frames, **BACKTEST).predictions
    for setting in ("naive", "alone", "federated", "pooled"):
        is_equal = changed[setting] == backtest.predictions[setting]
        assert is_equal.filter(changed["origin"] < datetime(2023, 3, 3)).all()
        if setting != "naive":
            assert is_equal.filter(changed["origin"] > datetime(2023, 4, 10)).mean() < 0.5


def test_scores_by_period_and_verdicts_match_the_predictions(backtest, tmp_path):
    rmse = {
        name: ((pl.col(name) - pl.col("observed")) ** 2).mean().sqrt()
        for name in ("alone", "federated")
    }
    scores = backtest.backtest_scores.filter(setting="federated", metric="rmse")
    periods = {
        "window": pl.col("origin").dt.truncate("1mo"),
        "season": pl.when(pl.col("origin").dt.month() == 2)
        .then(pl.lit("DJF"))
        .otherwise(pl.lit("MAM")),
    }
    for name, period in periods.items():
        by_owner = backtest.predictions.group_by("owner", period.alias(name)).agg(
            value=rmse["federated"]
        )
        means = by_owner.group_by(name).agg(pl.col("value").mean(), owner=pl.lit("all"))
        assert_frame_equal(
            scores.drop_nulls(name)[by_owner.columns],
            pl.concat([by_owner, means[by_owner.columns]]),
            check_row_order=False,
            check_dtypes=False,
        )
    gains = backtest.predictions.group_by("owner").agg(gain=1 - rmse["federated"] / rmse["alone"])
    assert backtest.verdicts["gain"].to_numpy() == pytest.approx(
        gains.sort("owner")["gain"].to_numpy(), abs=1e-5
    )

    backtest.save(tmp_path)
    assert_frame_equal(skerry.load(tmp_path).backtest_scores, backtest.backtest_scores)
    assert pl.read_csv(tmp_path / "backtest.csv").height == backtest.backtest_scores.height
    report = (tmp_path / "report.html").read_text()
    assert all(text in report for text in ("2023-04-01", "March to May", "each of 3 windows"))


@pytest.mark.parametrize("owner_count", [3, 4])
def test_means_by_window_do_not_single_out_an_owner_that_stops_early(owner_count):
    frames = make_gauges(owner_count)
    frames["owner-0"] = frames["owner-0"].filter(pl.col("time") < WINDOW_STARTS[2] - timedelta(3))
    run = skerry.run(frames, **BACKTEST)
    filters = {"setting": "federated", "metric": "mae"}
    last = dict(
        run.backtest_scores.filter(window=WINDOW_STARTS[2], **filters)["owner", "value"].rows()
    )
    overall = run.scores.filter(pl.col("lead").is_null(), owner="owner-0", **filters)[
        "value"
    ].item()
    mean = last.pop("all", None)
    assert len(last) == owner_count - 1
    assert mean == (pytest.approx(np.mean([overall, *last.values()])) if len(last) >= 3 else None)


def test_compare_scores_all_windows(backtest):
    settings = BACKTEST | {"predictions": False}
    table = skerry.compare(make_gauges(), vary={"model": ["linear"]}, **settings).table
    errors = backtest.predictions["pooled"] - backtest.predictions["observed"]
    expected = np.sqrt((errors**2).mean())
    assert table.filter(setting="pooled")["test_rmse"].item() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_from": "2023-04-28"}, "too short for --folds 3.* leaves 2 origins"),
        ({"test_from": None, "split_by_owner": True}, "Leave out --split-by-owner"),
        ({"privacy": "owner", "epsilon": 1, "rounds": 1, "model": "mlp"}, "Leave out --folds"),
        ({"task": "impute", "horizon": None}, "Leave out --folds"),
    ],
)
def test_unusable_settings_are_rejected(settings, message):
    with pytest.raises(SkerryError, match=message):
        skerry.run(make_gauges(1), **BACKTEST | settings)
