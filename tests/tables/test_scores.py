"""Scores compared with scikit-learn's, and predictions for new rows."""

import numpy as np
import polars as pl
import pytest
import xgboost
from sklearn import metrics
from tables.farms import (
    add_grade_column,
    get_score,
    join_predictions,
    make_farm,
    make_farms,
    run_classification,
    run_regression,
    update_columns,
)

import skerry
from skerry import xgboost_inputs


def assert_scores_equal(run, expected):
    for metric, value in expected.items():
        assert get_score(run, metric, owner="a") == pytest.approx(value), metric


def test_regression_scores_match_scikit_learn():
    data = make_farms()
    run = run_regression(data)
    rows = join_predictions(run, data).filter(owner="a")
    assert rows["observed"].equals(rows["loss"])
    pair = rows["observed"], rows["federated"]
    assert_scores_equal(
        run,
        {
            "rmse": metrics.root_mean_squared_error(*pair),
            "mae": metrics.mean_absolute_error(*pair),
            "median_ae": metrics.median_absolute_error(*pair),
            "r2": metrics.r2_score(*pair),
        },
    )
    training_rows = data["a"].filter(pl.col("date") < pl.date(2022, 5, 26))
    assert rows["naive"].to_numpy() == pytest.approx(training_rows["loss"].mean())
    assert 0.65 < get_score(run, "coverage_80") < 0.92


def test_binary_scores_match_scikit_learn():
    data = make_farms()
    run = run_classification(data, threshold=8, ignore="lice", folds=3)
    rows = join_predictions(run, data).filter(owner="a")
    observed, probability = rows["loss"] > 8, rows["federated"]
    assert (rows["observed"] == observed).all()
    assert_scores_equal(
        run,
        {
            "auc": metrics.roc_auc_score(observed, probability),
            "brier": metrics.brier_score_loss(observed, probability),
            "accuracy": metrics.accuracy_score(observed, probability > 0.5),
            "precision": metrics.precision_score(observed, probability > 0.5),
            "recall": metrics.recall_score(observed, probability > 0.5),
            "f1": metrics.f1_score(observed, probability > 0.5),
        },
    )


@pytest.mark.parametrize("model", ["linear", "trees"])
def test_multiclass_labels_are_kept_when_an_owner_lacks_a_class(model, tmp_path):
    data = {name: add_grade_column(frame) for name, frame in make_farms().items()}
    data["b"] = data["b"].filter(pl.col("grade") != "god")
    data["c"][0, "grade"] = data["c"][0, "grade"].upper()
    data["a"][299, "grade"] = "only in the test"
    run = run_classification(data, target="grade", model=model, trees=30, tree_lr=0.4, tree_l2=1)
    rows = run.predictions.filter(owner="a")
    pair = rows["observed"], rows["federated"]
    assert "only in the test" in pair[0]
    classes = ["dårlig", "god", "svært dårlig"]
    f1 = metrics.f1_score(*pair, labels=classes, average="macro")
    assert_scores_equal(run, {"accuracy": metrics.accuracy_score(*pair), "f1": f1})
    assert get_score(run, "accuracy") > 0.75

    new_rows = add_grade_column(make_farm(9))
    predicted = skerry.load(run.save(tmp_path / "run")).predict(new_rows.drop("grade"))
    assert (predicted["predicted"] == new_rows["grade"]).mean() > 0.75
    probabilities = predicted.select(f"probability {name}" for name in classes)
    assert probabilities.sum_horizontal().to_numpy() == pytest.approx(1, abs=1e-5)


def test_classes_setting_determines_the_positive_class():
    data = update_columns(
        make_farms(), loss=pl.when(pl.col("loss") > 8).then(pl.lit("high")).otherwise(pl.lit("low"))
    )
    high_loss_row = pl.DataFrame({"temp": [20.0], "lice": [0.0], "method": ["thermal"]})
    predicted = (
        run_classification(data, classes="low,high").predict(high_loss_row).row(0, named=True)
    )
    assert predicted["predicted"] > 0.99
    assert predicted["class"] == "high"


def test_several_targets_are_scored_where_each_was_observed():
    growth = pl.when(pl.int_range(pl.len()) % 3 > 0).then(100 * pl.col("temp") + pl.col("lice"))
    data = update_columns(make_farms(), growth=growth)
    data["c"] = data["c"].drop("growth")
    run = run_regression(data, target="loss,growth", inputs="temp,lice,method", min_owners=2)
    assert run.predictions["target"].value_counts(sort=True).rows() == [
        ("loss", 180),
        ("growth", 80),
    ]
    r2 = run.scores.filter(owner="all", setting="federated", metric="r2")
    assert (r2["value"] > 0.9).to_list() == [True, True]
    assert run.predict(make_farm(9).head(4)).height == 8


def test_predict_accepts_missing_values_and_unknown_categories(tmp_path):
    run = run_regression(
        update_columns(make_farms(), method=pl.col("method").replace({"thermal": "M"}))
    )
    (tmp_path / "new.csv").write_text("method,lice,temp\nlaser,2,10\n,2,10\nM,2,10\nM,,10\n")
    (tmp_path / "one.csv").write_text("method,lice,temp\nM,2,10\n")
    predicted = run.predict(tmp_path / "new.csv")
    assert predicted["row"].to_list() == [0, 1, 2, 3]
    assert predicted["predicted"].to_list() == pytest.approx([8, 8, 10, 10], abs=0.3)
    assert run.predict(tmp_path / "one.csv")["predicted"][0] == predicted["predicted"][2]
    with pytest.raises(skerry.SkerryError, match="the model needs lice"):
        run.predict(make_farm(9).drop("lice"))
    with pytest.raises(skerry.SkerryError, match="'lice' holds text such as 'many'"):
        run.predict(make_farm(9).with_columns(lice=pl.lit("many")))


@pytest.mark.parametrize("settings", [{}, {"task": "classify", "threshold": 8}])
def test_exported_xgboost_model_reproduces_predictions(settings, tmp_path):
    run = run_regression(make_farms(), model="trees", trees=10, **settings)
    run.predictor.save(tmp_path / "model")
    new_rows = make_farm(9)
    new_rows[0, "method"], new_rows[1, "temp"] = "laser", None
    inputs = xgboost_inputs(run, new_rows)
    assert inputs["lice"].to_numpy() == pytest.approx(new_rows["lice"].to_numpy())
    booster = xgboost.Booster(model_file=tmp_path / "model" / "shared" / "xgboost.json")
    xgboost_predictions = booster.inplace_predict(inputs.to_numpy())
    assert xgboost_predictions == pytest.approx(
        run.predict(new_rows)["predicted"].to_numpy(), abs=1e-4
    )


def test_each_local_model_is_scored_on_every_owners_test_set():
    data = make_farms() | {"c": make_farm(2).with_columns(pl.col("loss") + 3)}
    run = run_regression(data)
    cross_scores = run.findings.run_result.cross_owner_scores
    (scores,), (pooled,) = cross_scores.by_owner, cross_scores.pooled
    assert scores.diagonal() == pytest.approx(
        [get_score(run, "rmse", "alone", owner) for owner in "abc"]
    )
    assert scores[0, 1] < 0.7 < 2.5 < scores[0, 2]
    assert pooled == pytest.approx(np.sqrt((scores**2).mean(1)))


def test_resolved_job_reproduces_its_scores():
    run = run_classification(make_farms(), threshold="median", where="temp>4", split="row")
    rerun = skerry.run(make_farms(), skerry.Job.of(**run.job.model_dump(mode="json")))
    assert rerun.scores.equals(run.scores)


def test_scotland_with_cages_held_out_equals_pooled(real_data):
    path = real_data / "salmon-scotland-weekly" / "pub_dataset.csv"
    columns = {"target": "mortality", "owner": "farm", "site": "cage", "ignore": "lmortRate"}
    run = run_classification(
        path, threshold="median", folds=5, split="site", model="trees", trees=40, **columns
    )
    assert get_score(run, "auc", "shared") == get_score(run, "auc", "pooled") > 0.82
