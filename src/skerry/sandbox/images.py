"""Container images, received as OCI archives and cached by SHA-256."""

import hashlib
import json
import logging
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from skerry.config.documents import read_json
from skerry.errors import SkerryError
from skerry.sandbox import UserCodeError, ensure_cache_entry, get_cache_directory
from skerry.sandbox.runtimes import Runtime, find_executable

log = logging.getLogger(__name__)

MAX_ARCHIVE_BYTES, MAX_UNPACKED_BYTES = 2**32, 2**34
_CHUNK_BYTES, _FILESYSTEM_BLOCK_BYTES, _UNPACK_TIMEOUT_SECONDS = 2**20, 4096, 1800


def get_archive_path(digest: str) -> Path:
    return get_cache_directory("images") / f"{digest}.tar"


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


@contextmanager
def receive_archive(digest: str) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that writes archive chunks. Keep the archive only if it matches `digest`."""
    hasher = hashlib.sha256()
    with TemporaryDirectory(dir=get_cache_directory("images")) as directory:
        with NamedTemporaryFile(dir=directory, delete=False) as temporary_file:

            def write_chunk(chunk: bytes) -> None:
                hasher.update(chunk)
                temporary_file.write(chunk)
                if temporary_file.tell() > MAX_ARCHIVE_BYTES:
                    raise SkerryError(f"An image may have at most {MAX_ARCHIVE_BYTES} bytes.")

            yield write_chunk
        if hasher.hexdigest() != digest:
            raise SkerryError("The image is not the one that the job names: its hash differs.")
        Path(temporary_file.name).replace(get_archive_path(digest))


def import_archive(path: Path) -> str:
    """Copy the archive at `path` into the cache, and return its SHA-256."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if not get_archive_path(digest).exists():
        with receive_archive(digest) as write_chunk:
            for chunk in read_chunks(path):
                write_chunk(chunk)
    return digest


def prepare_image_runtime(digest: str) -> Runtime:
    if not get_archive_path(digest).exists():
        raise SkerryError("This machine lacks the job's image. Name its archive with --model.")
    try:
        directory = ensure_cache_entry(
            "unpacked", digest, partial(_unpack_image, get_archive_path(digest))
        )
        process = read_json(directory / "bundle" / "config.json")["process"]
        environment = dict(assignment.split("=", 1) for assignment in process.get("env", []))
        root, command = directory / "bundle" / "rootfs", process["args"]
        return Runtime({"/": root}, command, environment, process["cwd"])
    except (OSError, EOFError, ValueError, LookupError, TypeError, tarfile.TarError) as error:
        log.warning("The image cannot be unpacked: %r", error)
        raise UserCodeError("is not an OCI archive of one image with a command") from None


def _unpack_image(path: Path, directory: Path) -> None:
    layout = directory / "layout"
    with tarfile.open(path, "r:") as tar:
        files = [member for member in tar if member.isfile() and not member.issparse()]
        tar.extractall(layout, files, filter="data")
    index = read_json(layout / "index.json")
    (manifest,) = index["manifests"]
    manifest["annotations"] = {"org.opencontainers.image.ref.name": "job"}
    (layout / "index.json").write_text(json.dumps(index))
    _validate_unpacked_size(layout)
    command = [
        find_executable("umoci", "umoci"),
        "unpack",
        "--rootless",
        "--image",
        "layout:job",
        "bundle",
    ]
    try:
        subprocess.run(
            command, cwd=directory, capture_output=True, check=True, timeout=_UNPACK_TIMEOUT_SECONDS
        )
    except subprocess.SubprocessError as error:
        raise ValueError(getattr(error, "stderr", "")) from None
    shutil.rmtree(layout)
    root = directory / "bundle" / "rootfs"
    root.chmod(0o755)
    # These are mount points in the sandbox, so they must not be symlinks.
    for mount_point in (root / name for name in ("proc", "dev", "tmp")):
        if mount_point.is_symlink() or not mount_point.is_dir():
            mount_point.unlink(missing_ok=True)
            mount_point.mkdir()


def _validate_unpacked_size(layout: Path) -> None:
    total_bytes = 0
    for blob in layout.glob("blobs/*/*"):
        if tarfile.is_tarfile(blob):
            # umoci's own layers end without padding.
            with suppress(tarfile.ReadError), tarfile.open(blob, "r|*") as layer:
                for member in layer:
                    if (
                        total_bytes := total_bytes + max(member.size, _FILESYSTEM_BLOCK_BYTES)
                    ) > MAX_UNPACKED_BYTES:
                        raise UserCodeError(
                            f"has an image that unpacks to over {MAX_UNPACKED_BYTES} bytes"
                        )
        elif not next(read_chunks(blob), b"{").startswith(b"{"):
            raise ValueError("a layer is neither plain nor compressed with gzip")
