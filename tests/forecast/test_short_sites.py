"""A site with insufficient history must not fail the other sites' forecasts."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from serving.hubs import start_model_server
from stations import make_station, make_stations

import skerry

LONG, SHORT = make_station(0, 60), make_station(1, 5)
DATA = {
    "new": SHORT,
    "mixed": pl.concat(
        [LONG.with_columns(site=pl.lit("old")), SHORT.with_columns(site=pl.lit("x"))]
    ),
    "half": LONG.with_columns(cloud=pl.when(pl.int_range(pl.len()) < 5).then("cloud")),
}


def test_site_with_insufficient_history_gets_a_placeholder_row(tmp_path):
    job = {"target": ["temp", "cloud"], "horizon": "2h", "lookback": "24h", "model": "linear"}
    predictor = skerry.run(make_stations(hours=300), **job).predictor
    forecasts = predictor.predict(DATA)
    empty = forecasts.filter(pl.col("predicted").is_null())
    assert set(empty["model"]) == {"too little history"}
    assert set(empty.select("owner", "site", "target").rows()) == {
        ("half", "half", "cloud"),
        *((*site, target) for site in [("new", "new"), ("mixed", "x")] for target in job["target"]),
    }
    expected = predictor.predict({"mixed": LONG})["predicted"]
    assert forecasts.filter(site="old")["predicted"].to_list() == pytest.approx(expected.to_list())

    predictor.save(tmp_path / "run")
    with start_model_server(tmp_path / "run") as server:
        remote = skerry.ServedModel.at(server.origin, "m", key=server.key)
        assert_frame_equal(remote.predict(DATA), forecasts)
        as_of = LONG["time"][-10]
        with pytest.warns(skerry.SkerryWarning, match="may have been trained on data after"):
            earlier = remote.predict(LONG, as_of=as_of)
        assert_frame_equal(earlier, predictor.predict(LONG.filter(pl.col("time") <= as_of)))
        for model in predictor, remote:
            with pytest.raises(skerry.SkerryError, match="at least 24 steps"):
                model.predict({"new": SHORT, "newer": SHORT})
