"""Small synthetic weather: waves that drift eastward, so a model can beat persistence."""

import numpy as np
import xarray as xr

# The mean, amplitude and units of each variable. Upper-air variables have levels.
SURFACE_VARIABLES = {
    "msl": (101_000, 900, "Pa"),
    "t2m": (280, 8, "K"),
    "u10": (0, 5, "m s**-1"),
    "v10": (0, 4, "m s**-1"),
}
UPPER_AIR_VARIABLES = {
    "z": (35_000, 900, "m**2 s**-2"),
    "t": (265, 6, "K"),
    "u": (5, 9, "m s**-1"),
    "v": (0, 7, "m s**-1"),
    "q": (0.003, 0.0005, "kg kg**-1"),
}


def make_weather_dataset(
    variables=("msl",),
    steps=120,
    degrees=15.0,
    levels=(500, 850),
    start="2020-01-01",
    hours=6,
    static=False,
    seed=0,
):
    """Return a global dataset in the CDS's older layout: north first, longitudes from 0."""
    rng = np.random.default_rng(seed)
    latitudes, longitudes = np.arange(90, -90.001, -degrees), np.arange(0, 360, degrees)
    times = np.datetime64(start, "ns") + np.arange(steps) * np.timedelta64(hours, "h")
    t, y, x = np.ix_(np.arange(steps), np.radians(latitudes), np.radians(longitudes))

    def generate_waves():
        total = 0.03 * rng.standard_normal((steps, len(latitudes), len(longitudes)))
        for wavenumber in (1, 2, 3):
            meridional_phase, zonal_phase = rng.uniform(0, 2 * np.pi, 2)
            phase = wavenumber * (x - rng.uniform(0.1, 0.16) * t) + zonal_phase
            total += np.cos(wavenumber * y + meridional_phase) * np.cos(phase)
        return total

    dataset = xr.Dataset(coords={"time": times, "latitude": latitudes, "longitude": longitudes})
    for name in variables:
        mean, amplitude, units = (SURFACE_VARIABLES | UPPER_AIR_VARIABLES)[name]
        dims, values = ["time", "latitude", "longitude"], generate_waves()
        if name in UPPER_AIR_VARIABLES:
            dataset.coords["level"] = ("level", list(levels), {"units": "millibars"})
            dims.insert(1, "level")
            values = np.stack([values + 0.3 * generate_waves() for _ in levels], 1)
        dataset[name] = (dims, (mean + amplitude * values).astype("float32"), {"units": units})
    if static:
        land = (np.sin(2 * x) * np.cos(3 * y) > 0.2)[0].astype("float32")
        dataset["lsm"] = (("latitude", "longitude"), land, {"units": "(0 - 1)"})
    return dataset


def write_weather_dataset(path, dataset=None, **settings):
    """Write `dataset`, or a new one with `settings`, as Zarr or NetCDF by the suffix of `path`."""
    dataset = make_weather_dataset(**settings) if dataset is None else dataset
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zarr":
        dataset.to_zarr(path, zarr_format=2)
    else:
        dataset.to_netcdf(path)
    return path


def split_latitude_bands(dataset):
    """Return three disjoint latitude bands of `dataset`, by owner."""
    latitude = dataset.latitude
    masks = {"north": latitude >= 20, "tropics": abs(latitude) < 20, "south": latitude <= -20}
    return {name: dataset.isel(latitude=mask) for name, mask in masks.items()}
