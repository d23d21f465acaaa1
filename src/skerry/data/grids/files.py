"""Opening paths, URLs and xarray objects as lazily loaded xarray datasets."""

import atexit
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from skerry.config.reader_options import ReaderOptions, parse_data_url
from skerry.data import directories, files
from skerry.data.grids.fields import BYTES_PER_MIB, wrap_read_errors
from skerry.data.grids.times import decode_times
from skerry.errors import SkerryError, format_list, require_dependency

# Public buckets are read anonymously, so no credentials are looked up.
_BUCKET_URL_TEMPLATES = {
    "gs": "https://storage.googleapis.com/{}/{}",
    "s3": "https://{}.s3.amazonaws.com/{}",
}
_OPEN_OPTIONS: dict[str, Any] = {"cache": False, "decode_times": False}


class OpenedDataset(NamedTuple):
    name: str
    owner: str
    """The owner's name from the caller or from a subdirectory, or ''."""
    dataset: Any
    options: ReaderOptions
    """The reader options, with the owner's sidecar settings applied."""


def open_datasets(source: Any, options: ReaderOptions, notes: list[str]) -> Iterator[OpenedDataset]:
    for owner, item in iter_source_items(source):
        if files.is_xarray(item):
            yield OpenedDataset(owner or "data", owner, to_dataset(item), options)
        elif not isinstance(item, str | Path):
            type_name = type(item).__name__
            raise SkerryError(f"Grids must be paths, URLs or xarray objects, not {type_name}.")
        elif address := parse_data_url(item):
            with wrap_read_errors(address):
                dataset = _open_remote_zarr(address)
            yield OpenedDataset(address, owner, dataset, options)
        else:
            root = directories.require_existing_path(item)
            yield from _open_path_datasets(root, root, owner, options, notes)


def iter_source_items(source: Any, owner: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (owner, item) for each path or object in `source`. The owner is '' if unnamed."""
    if isinstance(source, Mapping) and not files.is_xarray(source):
        for name, owner_source in source.items():
            yield from iter_source_items(owner_source, str(name))
    elif isinstance(source, list | tuple):
        for item in source:
            yield from iter_source_items(item, owner)
    else:
        yield owner, source


def to_dataset(xarray_object: Any) -> Any:
    if hasattr(xarray_object, "data_vars"):
        return xarray_object
    name = xarray_object.name
    return xarray_object.to_dataset(
        name=name if name and name not in xarray_object.coords else "value"
    )


def _open_path_datasets(
    root: Path, display_root: Path, owner: str, options: ReaderOptions, notes: list[str]
) -> Iterator[OpenedDataset]:
    skipped = []
    for path in sorted(directories.walk_directory(root)) if root.is_dir() else [root]:
        relative_path = path.relative_to(root)
        name = display_root / relative_path
        file_owner = owner or "".join(relative_path.parts[:-1][:1])
        if directories.is_hidden_path(relative_path) or path.suffix in (".toml", ".idx"):
            continue
        file_options = files.apply_sidecar_settings(path, options)
        with wrap_read_errors(str(name)):
            file_format = files.detect_array_format(path) or ""
            unpacked, datasets = None, []
            if file_format == "zip" and root == display_root:
                unpacked = extract_array_archive(path, file_options)
            elif file_format in ("netcdf", "grib", "zarr"):
                datasets = open_array_file(path, file_format)
        if unpacked:
            yield from _open_path_datasets(unpacked, name, file_owner, file_options, notes)
        elif not datasets:
            skipped.append(path.name)
        for dataset in datasets:
            yield OpenedDataset(str(name), file_owner, dataset, file_options)
    if skipped:
        notes.append(f"Passed over what is not NetCDF, Zarr or GRIB: {format_list(skipped, 5)}.")


@cache
def _extract_archive(path: Path, mtime_ns: int) -> Path:
    """Extract the zip file `path` to a temporary directory, as NetCDF and GRIB need real files.

    `mtime_ns` is only part of the cache key.
    """
    directory = Path(tempfile.mkdtemp(prefix="skerry-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(directory)
    entries = list(directory.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else directory


def extract_array_archive(path: Path, options: ReaderOptions) -> Path | None:
    """Return a directory with the content of the zip file `path`, or None if it has no arrays."""
    if not is_array_archive(path):
        return None
    files.open_archive(path, options).close()
    return _extract_archive(path.absolute(), path.stat().st_mtime_ns)


@contextmanager
def open_array_source(source: Any) -> Iterator[Any]:
    """Yield the dataset of a NetCDF or Zarr path, a URL or an xarray object, which stays open."""
    if files.is_xarray(source):
        yield to_dataset(source)
    elif address := parse_data_url(source):
        yield _open_remote_zarr(address)
    else:
        with open_array_file(source, files.detect_array_format(source) or "")[0] as dataset:
            yield dataset


def is_array_archive(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        members = map(Path, archive.namelist())
        return any(
            m.suffix.lower() in files.ARRAY_SUFFIXES or m.name in directories.ZARR_MARKER_FILENAMES
            for m in members
        )


def open_array_file(path: Path, file_format: str) -> list[Any]:
    require_dependency("xarray", "grid", "Reading NetCDF, Zarr or GRIB")
    import xarray

    if file_format == "zarr":
        from zarr.storage import LocalStore

        return [_open_zarr(LocalStore(path, read_only=True))]
    if file_format == "grib":
        from skerry.data.grids.grib import open_grib_file

        return open_grib_file(path)
    import netCDF4

    # Blocks are cached by Skerry. HDF5's own cache would grow with each open file.
    netCDF4.set_chunk_cache(BYTES_PER_MIB // 4)
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        dataset = xarray.open_dataset(path.absolute(), engine="netcdf4", **_OPEN_OPTIONS)
        dataset = decode_times(dataset)
    _validate_file_size(path, dataset)
    return [dataset]


def _validate_file_size(path: Path, dataset: Any) -> None:
    """Reject a truncated classic NetCDF file, whose missing bytes would be read as zeros."""
    sizes = (
        getattr(v.encoding.get("dtype"), "itemsize", 0) * v.size for v in dataset.variables.values()
    )
    with path.open("rb") as file:
        if file.read(3) == b"CDF" and path.stat().st_size < sum(sizes):
            raise SkerryError("It is cut short. Download or copy it again.")


def _open_remote_zarr(address: str) -> Any:
    require_dependency("zarr", "grid", "Reading Zarr by URL")
    from skerry.data.grids.http_store import HttpStore

    scheme, _, rest = address.partition("://")
    if Path(rest).suffix.lower() in files.ARRAY_SUFFIXES | files.TABLE_SUFFIXES:
        raise SkerryError("Only Zarr is read by URL. Download this file first.")
    if scheme in _BUCKET_URL_TEMPLATES:
        address = _BUCKET_URL_TEMPLATES[scheme].format(*rest.partition("/")[::2])
    store = HttpStore(address)
    try:
        # HTTP cannot list directories, so the store needs consolidated metadata.
        return _open_zarr(store, consolidated=True)
    except FileNotFoundError, ValueError:
        if not store.is_metadata_denied:
            raise
        raise SkerryError(
            "Its consolidated metadata is absent or forbidden (HTTP 403). Check the URL. Stores "
            "are read without credentials: download a private one, and give the local path."
        ) from None


def _open_zarr(store: Any, consolidated: bool | None = None) -> Any:
    import numcodecs.registry
    import xarray

    # A store names its own codecs, and pickle would execute arbitrary code from a chunk.
    numcodecs.registry.codec_registry.pop("pickle", None)
    with warnings.catch_warnings(action="ignore"):
        dataset = xarray.open_dataset(
            store, engine="zarr", consolidated=consolidated, **_OPEN_OPTIONS
        )
        return decode_times(dataset)
