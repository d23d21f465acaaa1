"""Encoding station forecasts in the formats of `skerry predict --out` that are not tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from skerry.config import Job
from skerry.data import names
from skerry.data.auxiliary_inputs import InputSources, list_sites
from skerry.data.nwp_io.reader import get_auxiliary_reader_options
from skerry.data.site_matching import LATITUDE_PATTERN, LONGITUDE_PATTERN, SiteIndex, SiteKey
from skerry.data.site_metadata import collect_site_attributes, read_site_metadata
from skerry.data.station_netcdf import encode_station_forecasts
from skerry.data.table import SITE_COLUMN, Table
from skerry.data.time_cutoff import AsOf
from skerry.errors import format_list, require_dependency, warn_user
from skerry.inference.predictor import Predictor

if TYPE_CHECKING:
    from skerry.client.served_model import ServedModel

SUFFIXES = (".html", ".png", ".nc")


def encode_forecasts(
    predictor: Predictor | ServedModel,
    job: Job,
    sources: InputSources,
    as_of: AsOf,
    suffix: str,
    notes: list[str],
) -> bytes:
    """Predict, and return the file for `suffix`. A briefing shows the `notes` collected so far."""
    model_sources = sources
    if suffix == ".nc":
        require_dependency("xarray", "grid", "Writing NetCDF")
        if not (job.nwp_variables or job.site_attributes):  # Only the file needs the positions.
            model_sources = replace(sources, site_metadata=None)
    if isinstance(predictor, Predictor):
        tables = predictor.read_tables(model_sources, as_of)
        forecasts = predictor.task.predict_input(tables, partial(predictor.predict_tables, job=job))
    else:
        tables = predictor.read(model_sources, as_of)
        forecasts = predictor.task.predict_input(tables, partial(predictor.apply, job=job))
    units = _get_target_units(job, tables)
    if suffix == ".nc":
        positions = _find_positions(job, tables, sources)
        return encode_station_forecasts(forecasts, units, positions)
    from skerry.report.briefing import Briefing  # Matplotlib is slow to import.

    briefing = Briefing(job, forecasts, tables, units, list(notes))
    return briefing.render_png() if suffix == ".png" else briefing.render_html().encode()


def _get_target_units(job: Job, tables: Mapping[str, Table]) -> dict[str, str]:
    """Return the units that the input states or, failing that, those of the training data."""
    units = dict(job.conventions.units) if job.conventions else {}
    for table in tables.values():
        units |= table.units
    return {target: units.get(target, "") for target in job.target}


def _find_positions(
    job: Job, tables: Mapping[str, Table], sources: InputSources
) -> dict[SiteKey, tuple[float, float]]:
    """Return the sites' positions, from a station list or else from the input's own columns."""
    index, positions = SiteIndex(list_sites(tables)), {}
    for owner, table in tables.items():
        numeric = [name for name, kind in table.column_types.items() if kind != "text"]
        columns = [
            next((name for name in numeric if names.matches_pattern(name, pattern)), "")
            for pattern in (LATITUDE_PATTERN, LONGITUDE_PATTERN)
        ]
        if all(columns):
            rows = (
                table.frame[[SITE_COLUMN, *columns]].drop_nulls().unique(SITE_COLUMN, keep="last")
            )
            positions |= {(owner, site): (lat, lon) for site, lat, lon in rows.rows()}
    options = get_auxiliary_reader_options(job)
    metadata = read_site_metadata(sources.site_metadata, [sources.observations], options, index)
    known = {owner: collect_site_attributes(table) for owner, table in tables.items()}
    metadata.add_defaults(known, index)
    positions |= metadata.get_positions()
    if missing := [site for owner, site in index.sites if (owner, site) not in positions]:
        warn_user(
            f"The latitude and longitude of {format_list(missing, 5)} are not known, so the file "
            "has missing values for them. CF requires them: give --site-metadata a station list."
        )
    return positions
