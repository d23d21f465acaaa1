"""Categories, row filters, leakage notes and job validation."""

from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables.farms import (
    add_grade_column,
    get_column_encodings,
    get_notes,
    get_score,
    join_predictions,
    make_farm,
    make_farms,
    run_classification,
    run_regression,
    update_columns,
)

from skerry import SkerryError
from skerry.tasks.tables import labels

_LABELS = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=12)


@given(st.lists(st.lists(_LABELS | st.sampled_from("abc"), max_size=30), min_size=1, max_size=4))
def test_summed_bucket_counts_recover_frequent_labels(labels_by_owner):
    columns = [pl.Series(values, dtype=pl.String) for values in labels_by_owner]
    hashes_by_owner = [labels.hash_labels(column).to_numpy() for column in columns]
    ((hashes, counts),) = labels.find_frequent_hashes(
        lambda *args: sum(labels.count_buckets([column], *args) for column in hashes_by_owner), 1, 2
    )
    names = labels.decode_labels(
        sum(labels.encode_labels(column, hashes) for column in columns), counts
    )
    totals = Counter(label for values in labels_by_owner for label in values)
    expected = {label: count for label, count in totals.items() if count >= 2}
    assert dict(zip(names, counts, strict=True)) == expected


def test_owners_with_different_categories_and_spellings_share_one_model():
    data = {
        "a": make_farm(0, methods=["thermal", "bath"]),
        "b": make_farm(1, methods=["mechanical", "bath"]),
        "c": make_farm(2).with_columns(pl.col("method").str.to_uppercase() + "."),
    }
    run = run_regression(data, min_owners=2)
    assert len(get_column_encodings(run)["method"].hashes) == 3
    assert get_score(run, "rmse") < 0.6


def test_id_and_free_text_columns_are_dropped_and_reported():
    row_index = pl.int_range(pl.len())
    data = {
        name: frame.with_columns(
            sample_id=row_index * 7 + 3, remark=pl.format(f"seen by {name}, visit {{}}", row_index)
        )
        for name, frame in make_farms().items()
    }
    run = run_regression(data)
    assert list(get_column_encodings(run)) == ["temp", "lice", "method"]
    assert "Left out sample_id, remark" in get_notes(run)


def test_numbers_can_be_declared_categories():
    data = update_columns(
        make_farms(), method=pl.col("method").replace_strict({"thermal": 2}, default=1)
    )
    assert run_regression(data, categories="method").job.categories == ("method",)


@pytest.mark.parametrize(
    ("leak", "settings"),
    [
        (pl.col("loss").exp(), {}),
        (-pl.col("loss").exp(), {"task": "classify", "threshold": "median"}),
        (pl.col("loss") > 8, {}),
        (pl.format("band {}", pl.col("loss") // 3), {}),
    ],
)
def test_column_derived_from_target_is_rejected_as_leakage(leak, settings):
    with pytest.raises(SkerryError, match=r"^copy nearly gives loss away.* --ignore copy\."):
        run_regression(update_columns(make_farms(), copy=leak), **settings)


def test_a_leaking_column_is_accepted_in_inputs_or_ignore():
    data = update_columns(make_farms(), copy=pl.col("loss").exp())
    assert "copy" not in run_regression(data, ignore="copy").job.inputs
    run = run_regression(data, inputs=["temp", "copy"])
    assert "copy" in get_column_encodings(run)
    assert get_notes(run).startswith("copy nearly gives loss away")


def test_a_leaking_personal_input_is_used_only_if_it_is_named():
    data = make_farms()
    data["a"] = data["a"].with_columns(copy=2 * pl.col("loss"))
    run = run_regression(data)
    assert min(get_score(run, "rmse", name, "a") for name in ("alone", "federated")) > 0.4
    assert "copy nearly gives" in run.findings.owner_results["a"].report_data.notes[0]
    assert get_score(run_regression(data, inputs=["temp", "copy"]), "rmse", "alone", "a") < 0.1


def test_numeric_source_of_label_is_rejected_as_leakage():
    data = {
        name: add_grade_column(frame.with_columns(rate="loss"))
        for name, frame in make_farms().items()
    }
    with pytest.raises(SkerryError, match=r"^rate nearly gives grade away"):
        run_classification(data, target="grade")


def test_ordinary_inputs_are_not_reported_as_leakage():
    assert "nearly" not in get_notes(run_regression(make_farms()))


@pytest.mark.parametrize(
    ("where", "predicate"),
    [
        ("method=Thermal", pl.col("method") == "thermal"),
        (
            ["method=bath,thermal", "temp>=9"],
            (pl.col("method") != "mechanical") & (pl.col("temp") >= 9),
        ),
        ("cage!=c1", pl.col("cage") != "c1"),
        ("date<2022-05-01", pl.col("date") < pl.date(2022, 5, 1)),
    ],
)
def test_where_filters_rows(where, predicate):
    data = make_farms()
    run = run_regression(data, where=where, folds=2, split="site", ignore="method", site="cage")
    test_rows = join_predictions(run, data)
    assert (
        test_rows.height
        == test_rows.filter(predicate).height
        == pl.concat(data.values()).filter(predicate).height
    )
    assert list(get_column_encodings(run)) == ["temp", "lice"]


def test_where_may_leave_an_owner_with_no_rows():
    data = {
        name: frame.with_columns(area=3 + (name == "c")) for name, frame in make_farms().items()
    }
    run = run_regression(data, where="area=3", model="linear,trees", trees=3)
    assert run.verdicts.filter(owner="c")["verdict"].item() == "not tested"


def test_unit_offset_is_rejected_but_scale_difference_is_only_reported():
    data = update_columns(make_farms(), stock=pl.col("lice") * 1e6)
    small = data["c"].with_columns(stock=pl.col("stock").shuffle(0) / 1e4)
    assert "stock is hundreds of times" in get_notes(run_regression(data | {"c": small}))
    with pytest.raises(SkerryError, match="c has temp around 283"):
        run_regression(data | {"c": data["c"].with_columns(pl.col("temp") + 273.15)})


def test_season_feature_requires_two_complete_cycles():
    assert "season: calendar" not in get_column_encodings(
        run_regression(make_farms(cages=2, weeks=80))
    )
    seasonal_effect = 3 * (pl.col("date").dt.ordinal_day() * 2 * np.pi / 365).sin()
    run = run_regression(
        update_columns(make_farms(cages=2, weeks=170), loss=pl.col("loss") + seasonal_effect)
    )
    assert get_score(run, "rmse") < 0.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "method"}, "holds text at a, b, c"),
        ({"task": "classify"}, "too many different values"),
        ({"task": "classify", "threshold": 1000}, "No training row has loss above 1000"),
        ({"task": "classify", "threshold": "mean"}, "write median or a number"),
        ({"task": "classify", "target": "loss,temp", "threshold": 1}, "takes one --target"),
        ({"task": "classify", "target": "method", "classes": "bath,thermal"}, "'mechanical'"),
        ({"task": "classify", "target": "method", "where": "method=bath"}, "always 'bath'"),
        ({"threshold": 3}, "Leave out --threshold"),
        ({"horizon": "7d"}, "Leave out --horizon"),
        ({"task": "forecast", "horizon": "7d", "split": "row"}, "Leave out --split"),
        ({"where": "metod=bath"}, "Did you mean 'method'"),
        ({"where": "method=laser"}, "No row passes method=laser"),
        ({"where": "temp>warm"}, "Compare it with a number"),
        ({"where": "temp>"}, "Bad where"),
        ({"where": "temp>18"}, "too little data"),
        ({"where": "method=bath", "inputs": "method"}, "No column can help"),
        ({"split": "time", "ignore": "date"}, "cannot be split by time"),
        ({"event": "method"}, "give --horizon as a duration"),
    ],
)
def test_invalid_job_is_rejected_with_its_cause(settings, message):
    with pytest.raises(SkerryError, match=message):
        run_regression(make_farms(), **settings)


def test_a_note_names_a_column_with_more_categories_than_a_model_keeps():
    x, y = np.random.default_rng(0).normal(size=(2, 1400))
    frame = pl.DataFrame({"species": [f"s{row % 70}" for row in range(1400)], "x": x, "y": y})
    run = run_regression({"a": frame}, target="y")
    assert "species has 70 categories" in get_notes(run)
