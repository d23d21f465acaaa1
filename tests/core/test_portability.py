"""Skerry without the modules and functions that Windows lacks."""

import subprocess
import sys

import netCDF4
import pytest

from skerry.storage.serialization import unpack_state

IMPORT_ALL = """
import ast, importlib, os, pathlib, signal, sys
import skerry

root = pathlib.Path(skerry.__file__).parent
paths = [p for p in root.rglob("*.py") if p.stem != "__main__" and "migrations" not in p.parts]
names = [".".join(p.relative_to(root.parent).with_suffix("").parts) for p in paths]
POSIX_MODULES = {"resource", "fcntl", "pwd", "grp", "termios", "tty", "pty", "syslog", "uvloop"}
# Libraries choose their imports by platform, so they are loaded before anything is blocked.
for path in paths:
    for node in ast.parse(path.read_bytes()).body:
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        if is_import and "skerry" not in ast.unparse(node):
            exec(ast.unparse(node), {})
sys.modules.update(dict.fromkeys(POSIX_MODULES))
for name in "fork geteuid getuid killpg setsid statvfs sched_getaffinity O_NOFOLLOW".split():
    delattr(os, name)
for name in "SIGKILL SIGHUP SIGPIPE SIGALRM SIGUSR1".split():
    delattr(signal, name)
for name in names:
    importlib.import_module(name.removesuffix(".__init__"))
print(len(names))
"""
UNPACK = """
import sys
sys.modules["resource"] = None
from skerry.serving.netcdf_worker import main
main()
"""


def test_every_module_imports_without_posix_modules():
    result = subprocess.run([sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 200


@pytest.mark.parametrize("file_format", ["NETCDF3_64BIT_OFFSET", "NETCDF4"])
def test_only_classic_netcdf_is_parsed_without_resource_limits(file_format, tmp_path):
    with netCDF4.Dataset(tmp_path / "body.nc", "w", format=file_format) as file:
        file.createVariable("msl", "f4", [file.createDimension("x", 2000)])[:] = range(2000)
    body, command = (tmp_path / "body.nc").read_bytes(), [sys.executable, "-c", UNPACK, "10000"]
    reply = unpack_state(
        subprocess.run(command, input=body, capture_output=True, check=True).stdout
    )
    if file_format == "NETCDF4":
        assert reply == {"classic only": True}
    else:
        assert reply["variables"]["msl"]["data"].tolist() == list(range(2000))
