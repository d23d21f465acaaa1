"""RMSE, ACC, climatology and the swap, against independent implementations."""

import numpy as np
import pytest
import xarray as xr
from grid import fields
from grid.runs import create_grid_federation, get_scores_by_lead, run_grid_job

from skerry import SkerryError
from skerry.datasets.grid import input_perturbation
from skerry.tasks import create_task


def test_rmse_and_acc_agree_with_the_scores_library_on_era5(real_data):
    mse = pytest.importorskip("scores.continuous").mse
    (store,) = (real_data / "era5-global-6h").glob("*msl*")
    data = xr.open_zarr(store, chunks=None)[["msl"]].isel(valid_time=slice(100))
    data = data.reset_coords(drop=True).sortby("latitude").load()
    run = run_grid_job(data, horizon="12h", stride=6, local_steps=4)
    split, truth = run.findings.run_result.statistics.split, data["msl"].astype(float)
    origins = range(split.test_start - split.start, 100 - 2, 6)
    climatology = truth[: split.train_end - split.start].mean("valid_time")
    edges = np.radians((truth.latitude.values[:, None] + [-1.25, 1.25]).clip(-90, 90))
    weights = xr.DataArray(np.diff(np.sin(edges))[:, 0], [truth.latitude])

    def stack_by_origin(frames):
        return xr.DataArray(
            np.stack(frames), dims=["origin", *climatology.dims], coords=climatology.coords
        )

    predictions = [run.predict(data.isel(valid_time=slice(step + 1)))["msl"] for step in origins]
    forecasts = {
        "federated": stack_by_origin([prediction.squeeze()[1] for prediction in predictions]),
        "naive": stack_by_origin([truth[step] for step in origins]),
    }
    observed = stack_by_origin([truth[step + 2] for step in origins])
    assert len(origins) == 3 and not np.allclose(*forecasts.values(), rtol=0, atol=10)
    for owner, rows in {"all": slice(None), "tropics": slice(-20, 20)}.items():
        for setting, forecast in forecasts.items():
            f, o, c, w = (v.sel(latitude=rows) for v in (forecast, observed, climatology, weights))
            assert get_scores_by_lead(run, setting, "rmse", owner)[1] == pytest.approx(
                float(mse(f, o, weights=w)) ** 0.5, 1e-5
            )
            # The product of two anomalies, from three squared distances.
            ff, oo, fo = (
                mse(a, b, weights=w, preserve_dims="origin") for a, b in ((f, c), (o, c), (f, o))
            )
            assert get_scores_by_lead(run, setting, "acc", owner)[1] == pytest.approx(
                float(((ff + oo - fo) / 2 / np.sqrt(ff * oo)).mean()), 1e-5
            )


def test_a_uniform_error_gives_the_same_rmse_in_overlapping_regions():
    data = fields.make_weather_dataset(steps=60)
    data["msl"] = data["msl"] * 0 + 2 * xr.DataArray(np.arange(60), dims="time")
    data["msl"][:, 2:5, 3:9] = np.nan
    _, federation, preprocessor = create_grid_federation(data, regions="scorecard")
    for owner in federation.members.values():
        test = owner.data.build_test_set([preprocessor])
        assert test.compute_scores(test.naive)["rmse"][0, 1:] == pytest.approx([2, 4, 6, 8])


def test_the_whole_domain_scores_the_same_however_it_is_divided():
    data, scores = fields.make_weather_dataset(steps=60), []
    for regions in ("globe=-90:90", "bands", "scorecard"):
        job, federation, preprocessor = create_grid_federation(data, regions=regions)
        tests = [owner.data.build_test_set([preprocessor]) for owner in federation.members.values()]
        sums = sum(test.compute_totals([test.naive])["sums"] for test in tests)
        scores.append(create_task(job).compute_overall_scores({"sums": sums}))
    for metric in ("rmse", "acc"):
        for other in scores[1:]:
            np.testing.assert_allclose(other[metric], scores[0][metric], 1e-9)


@pytest.fixture(scope="module")
def three_years():
    data = fields.make_weather_dataset(steps=1100, hours=24, degrees=30)
    return data + 3000 * np.sin(2 * np.pi * data.time.dt.dayofyear / 365.25)


def test_climatology_is_seasonal_with_two_years_of_training_data(three_years):
    _, federation, preprocessor = create_grid_federation(three_years, regions="globe=-90:90")
    split = preprocessor.statistics.split
    scorer = federation.members["globe"].data.build_examples(preprocessor)["test"].scorer
    train = three_years["msl"].sortby("latitude")[: split.train_end - split.start]
    for step in (900, 1095):
        distance = abs(train.time.dt.dayofyear - int(three_years.time[step].dt.dayofyear))
        window = (1 - np.minimum(distance, 366 - distance) / 31).clip(0)
        means = scorer.climatology.get_means(np.array([split.start + step]))[0, 0]
        np.testing.assert_allclose(means, train.weighted(window).mean("time"), 1e-6)


def test_a_swap_replaces_the_same_fraction_of_each_region_from_an_adjacent_season(three_years):
    _, federation, preprocessor = create_grid_federation(three_years)
    split = preprocessor.statistics.split
    for owner in federation.members.values():
        for tick in (split.start, split.test_start, split.end - 1):
            view, ticks = owner.data.input_view, np.array([tick])
            swapped = input_perturbation.perturb_frames(view, ticks, 0.3, [owner.data.region])
            changed = swapped != view.read_frames(ticks)
            assert changed.sum() == round(0.3 * changed.size)
            sources = (view.read_frames(ticks + offset) for offset in (-91, 91))
            assert any((swapped == source)[changed].all() for source in sources)


def test_the_swap_is_on_with_two_seasons_and_rejected_with_fewer(three_years):
    run = run_grid_job(three_years, horizon="2d", stride=20)
    for setting in ("naive", "alone", "federated", "pooled"):
        assert (
            get_scores_by_lead(run, setting, "rmse_swapped") > get_scores_by_lead(run, setting)
        ).all()
    assert (
        get_scores_by_lead(run, "climatology", "rmse_swapped")
        == get_scores_by_lead(run, "climatology")
    ).all()
    with pytest.raises(SkerryError, match="needs two of them"):
        create_grid_federation(fields.make_weather_dataset(steps=60), swap=0.3)
