import copy
import json
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from trees.tables import TARGET_TYPES, create_federation, create_tree_estimator, make_table

from skerry.config import Job
from skerry.datasets.example_refs import REFIT_EXAMPLES, TRAINING_EXAMPLES
from skerry.datasets.example_schema import ExampleSchema, Feature
from skerry.datasets.examples import ArrayExamples
from skerry.errors import SkerryError
from skerry.federation import CheckpointStore, InProcessFederation
from skerry.models.trees import BoostedTreesEstimator, bins, steps
from skerry.models.trees.forest import parse_tree_reply
from skerry.storage.records import get_field_values
from skerry.storage.serialization import pack_state, unpack_state


def pack_model(model):
    return pack_state({"model": model})


def predict_inputs(estimator, model, x):
    return estimator.predict(model, ArrayExamples(x, x[:, :0]))


@given(
    target_type=st.sampled_from(TARGET_TYPES),
    seed=st.integers(0, 1000),
    owner_count=st.integers(2, 6),
    fraction=st.sampled_from([1, 0.6]),
    sort_key=st.sampled_from(["random", "target", "column"]),
)
def test_trees_do_not_depend_on_how_rows_are_partitioned(
    target_type, seed, owner_count, fraction, sort_key
):
    x, y, schema = make_table(target_type, 400, seed)
    rng = np.random.default_rng(seed)
    sort_values = {"random": rng.random(len(x)), "target": y[:, 0], "column": x[:, 0]}[sort_key]
    partitions = np.split(
        np.argsort(sort_values), np.sort(rng.integers(0, len(x), owner_count - 1))
    )
    estimator = create_tree_estimator(
        schema, trees=6, tree_depth=4, tree_rows=fraction, tree_columns=fraction, seed=seed
    )
    pooled = estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)
    assert pooled.tree_count > 0
    assert pack_model(
        estimator.fit(create_federation(x, y, [*partitions, []]), TRAINING_EXAMPLES)
    ) == pack_model(pooled)


def test_block_size_and_thread_count_do_not_change_the_model(monkeypatch):
    x, y, schema = make_table("leads", 3000)
    estimator = create_tree_estimator(schema, trees=5)
    baseline = estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)
    monkeypatch.setattr("skerry.models.trees.row_blocks._MAX_BLOCK_ROW_COUNT", 100)
    monkeypatch.setattr(steps, "_MIN_ROWS_PER_THREAD", 1)
    assert pack_model(estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)) == pack_model(
        baseline
    )


@pytest.mark.parametrize("categories", [False, True])
@pytest.mark.parametrize("target_type", TARGET_TYPES)
def test_xgboost_loads_the_file_and_predicts_the_same(target_type, categories):
    x, y, schema = make_table(target_type, 2000, categories=categories)
    estimator = create_tree_estimator(schema, trees=20, tree_min_weight=1)
    model = estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)
    booster = xgboost.Booster(model_file=bytearray(estimator.export_files(model)["xgboost.json"]))
    x = make_table(target_type, 2000, seed=1, categories=categories)[0]
    x[::7, 0] = x[::11, -1] = np.nan
    x[1:30, 0] = model.bins.edges[0, :29]
    expected = booster.predict(xgboost.DMatrix(x)).reshape(len(x), -1)
    np.testing.assert_allclose(predict_inputs(estimator, model, x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("target_type", "objective"), [("squared", "reg:squarederror"), ("logistic", "binary:logistic")]
)
def test_predictions_match_xgboost_when_bins_are_identical(target_type, objective):
    x, y, schema = make_table(target_type, 3000, categories=False)
    x = np.round(x * 4)
    estimator = create_tree_estimator(schema, trees=10, tree_depth=3, tree_l2=1, tree_min_weight=20)
    model = estimator.fit(create_federation(x, y, validation_stride=0), TRAINING_EXAMPLES)
    settings = {"objective": objective, "max_depth": 3, "eta": 0.1, "min_child_weight": 20}
    booster = xgboost.train({**settings, "nthread": 1}, xgboost.DMatrix(x, y), 10)
    expected = booster.predict(xgboost.DMatrix(x))
    np.testing.assert_allclose(predict_inputs(estimator, model, x)[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("method", ["fedavg", "round-robin"])
def test_owners_that_each_lack_a_class_learn_all_classes(method):
    x, y, schema = make_table("softmax", 3000)
    partitions = [np.flatnonzero((np.arange(len(y)) % 3 == i) & (y[:, 0] != i)) for i in range(3)]
    estimator = create_tree_estimator(schema, method=method, trees=300)
    model = estimator.fit(create_federation(x, y, [*partitions, []]), TRAINING_EXAMPLES)
    x, y, _ = make_table("softmax", 1000, seed=1)
    predicted = predict_inputs(estimator, model, x)
    assert log_loss(y, predicted) < 0.7  # A uniform prediction gives 1.1.
    for label in range(3):
        assert (predicted.argmax(1) == label)[y[:, 0] == label].mean() > 0.5


def test_every_lead_is_learned_through_the_sketch():
    x, y, schema = make_table("leads", 4000)
    y[:, 5] = np.nan
    estimator = create_tree_estimator(schema, trees=150, tree_columns=1)
    model = estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)
    x, y, _ = make_table("leads", 1000, seed=1)
    predicted = predict_inputs(estimator, model, x)
    assert (predicted[:, 5] == 0).all()
    unexplained = np.nanmean((predicted - y) ** 2, 0) / np.nanvar(y, 0)
    assert np.delete(unexplained, 5).max() < 0.4


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (100, 101_325)])
def test_relative_loss_is_invariant_to_scale_and_offset(scale, offset):
    x, y, schema = make_table("squared", 2000, categories=False)
    estimator = create_tree_estimator(schema, trees=30)
    unscaled_loss = estimator.fit(create_federation(x, y), TRAINING_EXAMPLES).loss_curve[-1]
    scaled_loss = estimator.fit(
        create_federation(x * scale + offset, y * scale + offset), TRAINING_EXAMPLES
    ).loss_curve[-1]
    assert scaled_loss / scale**2 == pytest.approx(unscaled_loss, rel=0.05)


def test_refit_uses_the_early_stopping_tree_count_on_all_rows():
    x, y, schema = make_table("squared", 600)
    estimator, federation = (
        create_tree_estimator(schema, tree_patience=5, tree_lr=0.5),
        create_federation(x, y),
    )
    scored = estimator.fit(federation, TRAINING_EXAMPLES)
    assert scored.tree_count == np.argmin(scored.loss_curve) + 1 >= len(scored.loss_curve) - 5
    assert len(scored.loss_curve) < 50
    error = np.mean((predict_inputs(estimator, scored, x[::5]) - y[::5]) ** 2)
    assert min(scored.loss_curve) == pytest.approx(error, rel=1e-4)

    direct = create_tree_estimator(schema, trees=scored.tree_count, tree_lr=0.5).fit(
        create_federation(x, y, validation_stride=0), TRAINING_EXAMPLES
    )
    assert pack_model(estimator.fit(federation, REFIT_EXAMPLES, scored)) == pack_model(direct)
    assert direct.loss_curve == ()
    assert not federation.members["0"].memory
    assert not federation.members["0"].cache


def test_trees_that_increase_validation_loss_are_dropped():
    x, y, schema = make_table("squared", 500)
    y[::5] = -y[::5]
    estimator, federation = create_tree_estimator(schema), create_federation(x, y)
    model = estimator.fit(federation, TRAINING_EXAMPLES)
    assert model.tree_count == estimator.fit(federation, REFIT_EXAMPLES, model).tree_count == 0
    booster = xgboost.Booster(model_file=bytearray(estimator.export_files(model)["xgboost.json"]))
    np.testing.assert_allclose(
        booster.inplace_predict(x), predict_inputs(estimator, model, x)[:, 0]
    )


@pytest.mark.parametrize("target_type", TARGET_TYPES)
def test_a_single_all_missing_row_gives_finite_predictions(target_type):
    x, y, schema = make_table(target_type, 1)
    estimator = create_tree_estimator(schema, trees=3, tree_l2=0, tree_min_weight=0)
    model = estimator.fit(create_federation(x * np.nan, y, validation_stride=0), TRAINING_EXAMPLES)
    assert np.isfinite(predict_inputs(estimator, model, x)).all()
    assert predict_inputs(estimator, model, x[:0]).shape == (0, schema.outputs)
    assert json.loads(estimator.export_files(model)["xgboost.json"])


def test_the_exported_model_predicts_in_the_units_of_the_data():
    x, y, schema = make_table("squared", 300)
    estimator = create_tree_estimator(replace(schema, units=((100.0, 7.0),)), trees=5)
    model = estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)
    booster = xgboost.Booster(model_file=bytearray(estimator.export_files(model)["xgboost.json"]))
    expected = 100 + 7 * predict_inputs(estimator, model, x)[:, 0]
    np.testing.assert_allclose(booster.inplace_predict(x), expected, rtol=1e-6)
    assert json.loads(booster.attr("columns")) == list("abcde")


def test_row_subsampling_does_not_depend_on_the_partition(monkeypatch):
    x, y, schema = make_table("leads", 6000)
    estimator = create_tree_estimator(
        schema, trees=10, tree_l2=0, tree_min_weight=1, tree_columns=1
    )
    baseline = estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)
    monkeypatch.setattr("skerry.models.trees._MAX_CELL_COUNT", y.size // 4)
    sampled = estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)
    assert sampled.forest.node_weights[0] / baseline.forest.node_weights[0] == pytest.approx(
        0.31, 0.1
    )
    assert sampled.loss_curve[-1] == pytest.approx(baseline.loss_curve[-1], rel=0.2)
    assert pack_model(
        estimator.fit(create_federation(x, y, np.split(np.arange(6000), [900])), TRAINING_EXAMPLES)
    ) == pack_model(sampled)


def test_a_method_for_networks_is_rejected_unless_a_network_uses_it():
    with pytest.raises(SkerryError, match="no method scaffold"):
        BoostedTreesEstimator.validate_job(Job.of(method="scaffold"))
    BoostedTreesEstimator.validate_job(Job.of(model="trees,mlp", method="scaffold"))


def test_an_infinite_target_is_rejected():
    x, y, schema = make_table("squared", 50)
    y[3] = np.inf
    with pytest.raises(SkerryError, match="infinite"):
        create_tree_estimator(schema).fit(create_federation(x, y), TRAINING_EXAMPLES)


def test_the_most_frequent_categories_get_bins():
    codes = np.concatenate([np.arange(1000), np.repeat(np.arange(700, 900), 20)])
    x, y = codes[:, None].astype("f4"), (codes[:, None] % 2).astype("f4")
    estimator = create_tree_estimator(
        ExampleSchema(1, 1, (Feature("site", 1000),)), trees=1, tree_lr=1, tree_l2=0
    )
    model = estimator.fit(create_federation(x, y, validation_stride=0), TRAINING_EXAMPLES)
    np.testing.assert_allclose(predict_inputs(estimator, model, x[1000:]), y[1000:], atol=0.1)
    booster = xgboost.Booster(model_file=bytearray(estimator.export_files(model)["xgboost.json"]))
    np.testing.assert_allclose(
        booster.inplace_predict(x), predict_inputs(estimator, model, x)[:, 0], 0, 1e-6
    )


def test_bins_have_similar_counts_and_separate_rare_values():
    rng = np.random.default_rng(0)
    rain = rng.exponential(size=20_000) * (rng.random(20_000) < 0.2)
    flags = np.r_[-np.inf, -1, 1, np.inf, np.zeros(19_996)]
    x = np.c_[101_325 + 500 * rng.normal(size=20_000), rain, flags].astype("f4")
    fitted_bins = bins.fit_bins(
        create_federation(x, x, validation_stride=0),
        TRAINING_EXAMPLES,
        (Feature("x"),) * 3,
        len(x),
        32,
    )
    pressure, rain, flags = (np.bincount(codes)[1:] for codes in bins.encode_bins(x, fitted_bins).T)
    assert len(pressure) == 32
    assert pressure.max() < 1.5 * pressure.mean()
    assert len(rain) > 24
    assert list(flags) == [1, 1, 19_996, 1, 1]


def test_feature_importance_is_low_only_for_the_noise_column():
    x, y, schema = make_table("squared", 2000)
    estimator = create_tree_estimator(schema, trees=20)
    importances = estimator.compute_feature_importance(
        estimator.fit(create_federation(x, y), TRAINING_EXAMPLES)
    )
    assert importances.sum() == pytest.approx(1)
    assert importances[3] < 0.02 < importances[[0, 1, 2, 4]].min()


def inject_faults(federation, monkeypatch, interrupted_call=None):
    """Evict caches and repeat calls at random, and interrupt call number `interrupted_call`."""
    runtime, call_numbers = federation.transport._runtime, count(1)
    execute_call = runtime.execute_call

    def execute_unreliably(call):
        if (call_number := next(call_numbers)) == interrupted_call:
            raise KeyboardInterrupt
        rng = np.random.default_rng(call_number)
        call.args.update(unpack_state(pack_state(call.args)))
        if rng.random() < 0.3:
            list(execute_call(call))
        for owner in federation.members.values():
            if rng.random() < 0.2:
                owner.cache.clear()
        return execute_call(call)

    monkeypatch.setattr(runtime, "execute_call", execute_unreliably)


def record_calls(federation, monkeypatch, method_name):
    """Return a list that receives each call to the transport's `method_name`."""
    calls, send = [], getattr(federation.transport, method_name)
    monkeypatch.setattr(
        federation.transport, method_name, lambda call: calls.append(call) or send(call)
    )
    return calls


@pytest.mark.parametrize("method", ["fedavg", "round-robin"])
@pytest.mark.parametrize("interrupted_call", [3, 20, 33, 41])
def test_restarts_and_repeated_calls_do_not_change_the_model(
    tmp_path, monkeypatch, method, interrupted_call
):
    x, y, schema = make_table("leads", 600)
    estimator = create_tree_estimator(schema, trees=19, tree_depth=3, tree_rows=0.7, method=method)
    reliable = create_federation(x, y, np.array_split(np.arange(600), 3))
    data = {name: owner.data for name, owner in reliable.members.items()}
    interrupted = InProcessFederation(data, CheckpointStore(tmp_path / "progress"))
    inject_faults(interrupted, monkeypatch, interrupted_call)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(interrupted, TRAINING_EXAMPLES)
    interrupted.checkpoints.flush()
    resumed = InProcessFederation(data, CheckpointStore(tmp_path / "progress"))
    inject_faults(resumed, monkeypatch)
    assert pack_model(estimator.fit(resumed, TRAINING_EXAMPLES)) == pack_model(
        estimator.fit(reliable, TRAINING_EXAMPLES)
    )


def test_a_tree_takes_one_round_trip_per_level_and_only_sums(monkeypatch):
    x, y, schema = make_table("squared", 3000)
    federation = create_federation(x, y)
    sum_calls = record_calls(federation, monkeypatch, "sum_replies")
    gather_calls = record_calls(federation, monkeypatch, "gather_replies")
    create_tree_estimator(schema, trees=10, tree_depth=3, tree_patience=0).fit(
        federation, TRAINING_EXAMPLES
    )
    called_steps = [call.step for call in sum_calls]
    assert called_steps.count(steps.compute_histograms) == 10 * 3 + 1
    assert called_steps.count(steps.compute_leaf_sums) == 10
    assert not gather_calls


def test_round_robin_assigns_trees_in_proportion_to_row_counts(monkeypatch):
    x, y, schema = make_table("squared", 600)
    federation = create_federation(
        x, y, [*np.split(np.arange(600), [100, 300]), []], validation_stride=0
    )
    calls = record_calls(federation, monkeypatch, "gather_replies")
    create_tree_estimator(schema, trees=60, method="round-robin").fit(federation, TRAINING_EXAMPLES)
    recipients = [call.owners for call in calls]
    assert [recipients.count((name,)) for name in "0123"] == [10, 20, 30, 0]
    assert len({tuple(recipients[i : i + 6]) for i in range(1, 61, 6)}) > 1


@pytest.mark.parametrize("name", ["roots", "features", "left_children", "leaf_indices"])
def test_a_forest_with_an_index_out_of_bounds_is_rejected(name):
    x, y, schema = make_table("squared", 300)
    estimator = create_tree_estimator(schema, trees=2)
    model = copy.deepcopy(estimator.fit(create_federation(x, y), TRAINING_EXAMPLES))
    getattr(model.forest, name)[0] = 10**6
    with pytest.raises(SkerryError, match="damaged"):
        predict_inputs(estimator, model, x)


@pytest.mark.parametrize("name", ["depth", "leaf_values"])
def test_an_incomplete_tree_from_an_owner_is_rejected(name):
    x, y, schema = make_table("squared", 300)
    model = create_tree_estimator(schema, trees=1).fit(create_federation(x, y), TRAINING_EXAMPLES)
    reply = get_field_values(model.forest)
    assert parse_tree_reply(reply, model.bins, 1, "north").depth == model.forest.depth
    del reply[name]
    with pytest.raises(SkerryError, match="from north are damaged"):
        parse_tree_reply(reply, model.bins, 1, "north")
