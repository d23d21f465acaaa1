"""A sandbox's file system and entry point, and the bubblewrap command that creates it."""

import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from skerry.config.custom_model import CustomModelSettings
from skerry.errors import SkerryError
from skerry.sandbox import seccomp

NOBODY_UID = 65534
_SYSTEM_PATHS = ("/usr/lib", "/usr/lib64", "/usr/bin", "/lib", "/lib64", "/bin", "/etc/ld.so.cache")
_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "POLARS_MAX_THREADS",
)


@dataclass(frozen=True)
class Runtime:
    mounts: dict[str, Path]
    """Read-only host files and directories, by their mount point in the sandbox."""
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    working_directory: str = "/tmp"


def find_executable(name: str, package: str) -> str:
    path = shutil.which(name)
    if not path:
        raise SkerryError(
            f"This job's code runs only in a sandbox, which needs {name}. "
            f"Install it with: sudo apt install {package}"
        )
    return path


def require_sandbox_support() -> None:
    if not seccomp.is_platform_supported():
        raise SkerryError("This job's code runs only in a sandbox, which needs 64-bit Linux.")
    find_executable("bwrap", "bubblewrap")


def create_python_runtime(packages: Path | None) -> Runtime:
    """Return a runtime with this interpreter and its libraries. `packages` takes precedence."""
    interpreter = Path(sys.executable).resolve()
    libraries = [p for p in map(Path, sys.path) if p.name in ("site-packages", "dist-packages")]
    standard_libraries = [Path(sys.base_prefix, name).resolve() for name in ("lib", "lib64")]
    mounts = _get_system_mounts() | {
        str(p): p for p in [*standard_libraries, interpreter, *libraries] if p.exists()
    }
    mounts["/runtime/skerry"] = Path(__file__).parents[1]
    if packages:
        mounts["/packages"] = packages
    python_path = ":".join(["/runtime", "/packages", *map(str, libraries)])
    return Runtime(mounts, [str(interpreter), "-SPum", "skerry.guest"], {"PYTHONPATH": python_path})


def build_bwrap_command(
    runtime: Runtime, limits: CustomModelSettings, info_fd: int, block_fd: int, seccomp_fd: int
) -> list[str]:
    """Build the command line. Bubblewrap reports its child PID on `info_fd`, waits for `block_fd`,
    and reads its seccomp filter from `seccomp_fd`.
    """
    bwrap, mounts = find_executable("bwrap", "bubblewrap"), runtime.mounts
    arguments: list[str | Path | int] = []
    if os.geteuid() == 0:
        # Root owns the host's files and is exempt from the process limit. So an outer bubblewrap
        # mounts the runtime at world-readable paths, and the inner one starts as nobody.
        staged = {mount_point: Path(f"/staged/{i}") for i, mount_point in enumerate(mounts)}
        arguments += [bwrap, "--die-with-parent", "--dev", "/dev", "--bind", "/proc", "/proc"]
        arguments += _build_bind_arguments(
            _get_system_mounts() | {str(staged[k]): path for k, path in mounts.items()}
        )
        tools = {"/setpriv": find_executable("setpriv", "util-linux"), "/bwrap": bwrap}
        arguments += _build_bind_arguments(
            {mount_point: Path(path) for mount_point, path in tools.items()}
        )
        # The parent-death signal is delivered only if the parent may signal the child.
        arguments += [
            "--dir",
            "/tmp",
            "--cap-add",
            "ALL",
            "--",
            "/bin/sh",
            "-c",
            '"$@"; exit',
            "sh",
        ]
        arguments += ["/setpriv", "--clear-groups", "--reuid", NOBODY_UID, "--regid", NOBODY_UID]
        arguments += ["--inh-caps", "-all"]
        bwrap, mounts = "/bwrap", staged
    arguments += [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    arguments += ["--uid", NOBODY_UID, "--gid", NOBODY_UID, "--hostname", "sandbox"]
    arguments += ["--die-with-parent", "--new-session", "--clearenv"]
    arguments += ["--info-fd", info_fd, "--block-fd", block_fd, "--seccomp", seccomp_fd]
    # The /tmp tmpfs would hide an environment under /tmp, so that is mounted afterwards.
    tmp_mounts = {
        mount_point: path for mount_point, path in mounts.items() if mount_point.startswith("/tmp/")
    }
    arguments += _build_bind_arguments(
        {mount_point: path for mount_point, path in mounts.items() if mount_point not in tmp_mounts}
    )
    arguments += ["--proc", "/proc", "--dev", "/dev", "--size", 2**24, "--tmpfs", "/dev/shm"]
    arguments += [
        "--size",
        int(limits.sandbox_scratch_gb * 1e9),
        "--tmpfs",
        "/tmp",
        *_build_bind_arguments(tmp_mounts),
    ]
    arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", runtime.working_directory]
    environment = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", **runtime.environment}
    environment |= {"HOME": "/tmp", "USER": "nobody", "MALLOC_ARENA_MAX": "2"}
    for name, value in (
        environment | dict.fromkeys(_THREAD_COUNT_VARIABLES, str(limits.sandbox_cores))
    ).items():
        arguments += ["--setenv", name, value]
    return [*map(str, arguments), "--", *runtime.command]


def _get_system_mounts() -> dict[str, Path]:
    return {name: Path(name) for name in _SYSTEM_PATHS if Path(name).exists()}


def _build_bind_arguments(mounts: dict[str, Path]) -> list[str | Path]:
    arguments: list[str | Path] = []
    for mount_point, path in mounts.items():
        if mount_point != "/":
            arguments += ["--dir", Path(mount_point).parent]
        arguments += ["--ro-bind", path, mount_point]
    return arguments
