"""Regions, and which cells and weights each owner's training depends on and updates."""

import numpy as np
import pytest
import xarray as xr
from grid import fields
from grid.runs import create_grid_federation

from skerry import SkerryError
from skerry.datasets.example_refs import TRAINING_EXAMPLES
from skerry.inference.fitted_pipeline import build_estimator
from skerry.training import steps
from skerry.training.requests import RoundRequest

DATA = fields.make_weather_dataset(("msl", "z"), steps=60, static=True)
NORTH = DATA.latitude > 20


def compute_updates(source, preprocessor=None, **settings):
    """Return each owner's first-round update, the preprocessor, and the network's learner."""
    job, federation, preprocessor = create_grid_federation(
        source, preprocessor, local_steps=3, **settings
    )
    estimator = build_estimator(job, preprocessor)
    learner = estimator.engine.learner
    request = RoundRequest(
        engine_spec=estimator.network_spec,
        method=job.method,
        examples=TRAINING_EXAMPLES,
        round_index=0,
        learning_rate=0.01,
        total_example_count=10**7,
        **learner.flatten_state({}),
    )
    replies = federation.gather(steps.compute_weighted_updates, {"request": request})
    return {name: reply["weights"] for name, reply in replies.items()}, preprocessor, learner


@pytest.mark.parametrize("model", ["fourcastnet", "pangu"])
def test_an_update_is_unchanged_by_cells_outside_the_region(model):
    regions = ["europe", "tropics", "south"]
    before, preprocessor, _ = compute_updates(DATA, model=model, regions=regions)
    inside = (DATA.latitude >= 35) & (DATA.latitude <= 75) & ((DATA.longitude + 12.5) % 360 <= 55)
    other = DATA.where(
        inside, fields.make_weather_dataset(("msl", "z"), steps=60, seed=1).assign(lsm=0.5)
    )
    after, _, _ = compute_updates(other, preprocessor, model=model, regions=regions)
    assert before["europe"].any() and (before["europe"] == after["europe"]).all()
    assert (before["tropics"] != after["tropics"]).any()


def test_with_public_fields_only_the_targets_are_the_owners_own():
    private = {
        name: [DATA, band] for name, band in fields.split_latitude_bands(DATA[["msl"]]).items()
    }
    before, preprocessor, _ = compute_updates(private, public_fields=True)
    outside = DATA.where(NORTH, DATA * 1.01)
    after, _, _ = compute_updates(
        {n: [outside, own] for n, (_, own) in private.items()}, preprocessor, public_fields=True
    )
    assert (before["north"] != after["north"]).any()
    private["south"][1] = private["south"][1] + 50
    after, refitted, _ = compute_updates(private, public_fields=True)
    assert (before["north"] == after["north"]).all() and (before["south"] != after["south"]).any()
    assert (refitted.normalization.cell_means == preprocessor.normalization.cell_means).all()


@pytest.mark.parametrize(
    "settings", [{}, {"bits": 16}, {"method": "median"}, {"method": "fedprox", "optimizer": "sgd"}]
)
def test_a_weight_is_averaged_over_the_owners_that_cover_it(settings):
    updates, preprocessor, learner = compute_updates(DATA, **settings)
    job, federation, _ = create_grid_federation(
        DATA, preprocessor, local_steps=3, lr=0.01, **settings
    )
    examples = {
        name: owner.data.build_examples(preprocessor)["train"]
        for name, owner in federation.members.items()
    }
    covered = {name: learner.compute_coverage_mask(training) for name, training in examples.items()}
    counts = {name: len(training) * training.weight / 10**7 for name, training in examples.items()}
    estimator = build_estimator(job, preprocessor)
    trainer = estimator.trainer_class(
        estimator.engine.learner.settings,
        estimator.network_spec,
        learner.weights,
        learner.flatten_state({}),
    )
    change = federation.run_rounds("one round", trainer).best.weights - learner.weights.initial

    is_north_only = covered["north"] & ~covered["tropics"] & ~covered["south"]
    assert updates["north"][is_north_only].any() and not updates["north"][~covered["north"]].any()
    expected = sum(updates.values()) / sum(covered[n] * counts[n] for n in updates).clip(1e-9)
    index = is_north_only if settings.get("method") == "median" else slice(None)
    tolerance = (0.3 if "bits" in settings else 1e-3) * np.linalg.norm(expected[index])
    assert np.linalg.norm((change - expected)[index]) < tolerance


def get_boxes(source, **settings):
    return create_grid_federation(source, **settings)[0].domain.boxes


def test_bands_share_no_cell_and_a_small_grid_is_split_in_three():
    data = fields.make_weather_dataset(steps=40, degrees=10)
    assert get_boxes(data) == {
        "north": (12, 0, 7, 36),
        "tropics": (7, 0, 5, 36),
        "south": (0, 0, 7, 36),
    }
    assert list(get_boxes(data.sel(latitude=slice(80, 30)))) == ["middle", "north", "south"]


def test_a_box_may_wrap_around_the_last_longitude():
    boxes = get_boxes(DATA, regions=["europe", "rest=-90:30"])
    assert boxes == {"europe": (9, 0, 3, 3), "rest": (0, 0, 9, 24)}
    assert get_boxes(DATA, regions=["a=40:60:-30:15", "rest=-90:30"])["a"] == (9, 22, 2, 4)


def test_owners_come_from_a_mask_or_from_separate_files(tmp_path):
    codes = xr.where(DATA["lsm"] > 0, 1, 2).rename("owner")
    codes.attrs = {"flag_values": [1, 2], "flag_meanings": "land sea"}
    codes.to_netcdf(tmp_path / "mask.nc")
    _, federation, preprocessor = create_grid_federation(DATA, region_mask=tmp_path / "mask.nc")
    assert (
        federation.owners == ("land", "sea") and (preprocessor.statistics.owner_counts == 1).all()
    )
    assert federation.members["land"].data.get_domain_mask().sum() == (codes == 1).sum()

    for name, band in fields.split_latitude_bands(DATA).items():
        fields.write_weather_dataset(tmp_path / "files" / f"{name}.nc", band)
    assert get_boxes(tmp_path / "files") == get_boxes(DATA)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regions": "eruope"}, "Did you mean 'europe'"),
        ({"regions": "a=50:10"}, "NAME=SOUTH:NORTH"),
        ({"regions": "a=1:2"}, "Region a: No cell"),
        ({"model": "linear"}, "fourcastnet, pangu"),
        ({"task": "forecast", "model": "pangu"}, "--task grid"),
        ({"task": "forecast", "size": None, "layers": None, "swap": 0.3}, "Leave out --swap"),
        ({"method": "ensemble"}, "no ensemble"),
        ({"outliers": 3}, "Leave out --outliers"),
        ({"target": "lsm"}, "lsm"),
        ({"horizon": "5d"}, "too short"),
        ({"horizon": "7h"}, "whole number"),
        ({"pretrain": "public:era5"}, "no public data named era5"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(SkerryError, match=message):
        create_grid_federation(DATA, **settings)
