"""Masked cells are the same for every model, are the only ones scored, and never leak."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from impute.weather_stations import (
    get_score,
    make_weather_station,
    make_weather_stations,
    prepare_owner_dataset,
    run_imputation,
)
from polars.testing import assert_frame_equal

from skerry.storage.serialization import pack_state
from skerry.tasks.impute import masks, smoothing
from skerry.tasks.series.panel import Panel

CELL_COLUMNS = ["site", "time", "target", "gap", "observed", "naive"]


def get_model_inputs(dataset, preprocessor):
    examples = dataset.build_examples(preprocessor)["test"]
    inputs = examples.get_windows() if dataset.panel.spec.is_windowed else examples.get_inputs()
    return (
        inputs,
        examples.get_error_scale(),
        *examples.get_error_groups().codes,
        examples.unscale_predictions(np.ones(examples.get_targets().shape)),
    )


@settings(max_examples=12)
@given(
    st.sampled_from([{"hide": 0.25}, {"hide": 0.5}, {"outages": 12}, {"hide": 0.35, "outages": 5}]),
    st.sampled_from(["linear", "itransformer"]),
    st.integers(0, 99),
    st.sampled_from([-1e6, 0.5, 300]),
)
def test_masked_cells_affect_neither_inputs_nor_preprocessor(gaps, model, seed, corrupt_value):
    frame, job = (
        make_weather_station(seed, 300, gaps=0.05),
        {"model": model, "target": "temp,humid", **gaps},
    )
    dataset, preprocessor = prepare_owner_dataset({"a": frame}, **job)
    site, columns = dataset.panel.sites[0], dataset.panel.spec.columns
    ticks = site.first + np.arange(len(frame))
    mask = masks.generate_mask(dataset.panel.spec, "a", ticks, None) & ~np.isnan(site.values)

    # The test mask also covers training cells, so the preprocessor is not refitted here.
    corrupted = replace(site, values=np.where(mask, np.float32(corrupt_value), site.values))
    other = type(dataset)(Panel(dataset.panel.spec, [corrupted]))
    for expected, actual in zip(
        get_model_inputs(dataset, preprocessor), get_model_inputs(other, preprocessor), strict=True
    ):
        np.testing.assert_array_equal(expected, actual)
    assert not np.array_equal(
        *(
            candidate.build_examples(preprocessor)["test"].get_targets()
            for candidate in (dataset, other)
        ),
        True,
    )

    scored = mask & (ticks >= preprocessor.split.test_start)[:, None]
    corrupted = frame.with_columns(
        pl.when(scored[:, i]).then(corrupt_value % 360).otherwise(column).alias(column)
        for i, column in enumerate(columns)
    )
    _, refitted = prepare_owner_dataset({"a": corrupted}, **job)
    assert pack_state({"preprocessor": refitted}) == pack_state({"preprocessor": preprocessor})


def test_changing_the_test_period_leaves_the_scored_model_unchanged():
    frames, late = make_weather_stations(2), pl.int_range(pl.len()) >= 560
    changed = {
        name: frame.with_columns(pl.col("temp", "humid") - 5 * late)
        for name, frame in frames.items()
    }
    first, second = (run_imputation(data, refit=False).predictor for data in (frames, changed))
    assert pack_state({"pipeline": first.pipeline}) == pack_state({"pipeline": second.pipeline})
    assert pack_state(first.personal_models) == pack_state(second.personal_models)


def test_every_model_seed_and_window_is_scored_on_the_same_cells():
    frames, common = make_weather_stations(2, gaps=0.03), {"hide": "35%", "predictions": True}
    expected = run_imputation(frames, **common).predictions
    for other in (
        {"seed": 5, "inputs": [], "lookback": "3d", "train_fraction": 0.3},
        {"model": "dlinear", "lookback": 720, "rounds": 1, "finetune": 0},
    ):
        actual = run_imputation(frames, **common | other).predictions
        assert_frame_equal(actual[CELL_COLUMNS], expected[CELL_COLUMNS])


@pytest.mark.parametrize("length", [13, 96, 720])
def test_windows_predict_each_masked_cell_exactly_once(length):
    frames = {
        "a": pl.concat(
            frame.with_columns(site=pl.lit(name))
            for name, frame in make_weather_stations(2).items()
        )
    }
    dataset, preprocessor = prepare_owner_dataset(
        frames, hide=0.5, model="dlinear", lookback=length, target="temp,sun"
    )
    examples = dataset.build_examples(preprocessor)["test"]
    y, query_mask = examples.get_targets(), examples.cells.query_mask
    assert (~np.isnan(y)).sum() == query_mask.sum() > 100
    assert examples.unscale_predictions(np.nan_to_num(y))[query_mask] == pytest.approx(
        examples.cells.ground_truth[query_mask], 1e-4
    )
    count = len(dataset.panel.spec.variables)
    observed_mask = examples.get_windows()[..., count : count + 2].swapaxes(1, 2).reshape(y.shape)
    assert not observed_mask[~np.isnan(y)].any()


def test_scores_use_masked_cells_with_linear_interpolation_as_baseline():
    frames = make_weather_stations(2, gaps=0.1)
    run = run_imputation(frames, hide=0.5, outages="6h", predictions=True, standardised=True)
    cells = run.predictions.filter(owner="a")
    joined = frames["a"].join(cells, "time", "left").with_row_index()
    scored = joined.drop_nulls("observed")
    assert scored["observed"].to_numpy() == pytest.approx(scored["temp"].to_numpy())
    assert scored["index"].min() >= 560
    interpolated = joined.select(pl.when(pl.col("observed").is_null()).then("temp").interpolate())
    inner = scored.filter(pl.col("index").is_between(585, 675))
    assert inner["naive"].to_numpy() == pytest.approx(
        interpolated["temp"][inner["index"]], abs=1e-4
    )
    rmse = ((cells["federated"] - cells["observed"]) ** 2).mean() ** 0.5
    assert get_score(run, "federated", owner="a") == pytest.approx(rmse, 1e-4)
    std = frames["a"]["temp"][:490].std(ddof=0)
    z_rmse = get_score(run, "federated", owner="a", metric="z_rmse")
    assert z_rmse == pytest.approx(rmse / std, 1e-3)


@pytest.mark.parametrize("fraction", [0.25, 0.35, 0.5])
def test_point_masks_are_independent_and_invariant_to_the_start_tick(fraction):
    spec = prepare_owner_dataset(make_weather_stations(1, hours=200), hide=fraction)[0].panel.spec
    mask = masks.generate_mask(spec, "a", np.arange(-500, 20_000), None)
    assert mask.mean(0) == pytest.approx(fraction, abs=0.015)
    others = (
        mask[:-1, 1],
        mask[1:, 0],
        masks.generate_mask(spec, "b", np.arange(20_499), None)[:, 0],
    )
    for other in others:
        assert (mask[:-1, 0] & other).mean() == pytest.approx(fraction**2, abs=0.015)
    assert (masks.generate_mask(spec, "a", np.arange(77, 99), None) == mask[577:599]).all()


def test_outages_mask_all_columns_up_to_the_maximum_length():
    spec = prepare_owner_dataset(make_weather_stations(1, hours=300), outages="12h")[0].panel.spec
    mask = masks.generate_mask(spec, "a", np.arange(20_000), None)
    assert (mask == mask[:, :1]).all()
    runs = pl.Series(mask[:, 0]).rle().struct.unnest().filter("value")["len"]
    assert set(runs) == set(range(1, 13))


@given(st.integers(0, 99), st.integers(1, 4), st.floats(0.1, 0.9))
def test_smoothing_is_the_gaussian_conditional_mean(seed, count, fraction):
    rng, steps = np.random.default_rng(seed), 12
    transition = rng.normal(size=(count, count))
    transition *= 0.6 / np.linalg.norm(transition, 2)
    stationary_covariance = np.linalg.solve(
        np.eye(count**2) - np.kron(transition, transition), np.eye(count).ravel()
    )
    lagged = [
        np.linalg.matrix_power(transition, k) @ stationary_covariance.reshape(count, count)
        for k in range(steps)
    ]
    covariance = np.block(
        [[lagged[i - j] if i >= j else lagged[j - i].T for j in range(steps)] for i in range(steps)]
    )
    values = np.where(
        rng.random(steps * count) < fraction, np.nan, rng.normal(size=len(covariance))
    )
    observed_mask, window = ~np.isnan(values), slice((smoothing.AUTOREGRESSION_ORDER + 1) * count)
    expected = covariance[:, observed_mask] @ np.linalg.solve(
        covariance[np.ix_(observed_mask, observed_mask)], values[observed_mask]
    )
    precision_blocks = smoothing.compute_precision_blocks(np.linalg.inv(covariance[window, window]))
    actual = smoothing.compute_conditional_means(
        values.reshape(steps, count), precision_blocks, np.arange(steps)
    )
    assert actual.ravel() == pytest.approx(expected, abs=1e-4)
