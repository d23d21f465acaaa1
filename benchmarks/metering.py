"""The time and peak memory of a command."""

import subprocess
import sys
import time

# A child's peak memory starts at its parent's, so each command gets a small parent of its own.
_WRAPPER_SOURCE = """import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\0", usage.ru_maxrss)
sys.exit(bool(status))"""


def measure_command(*command):
    """Run `command`, and return its seconds, peak megabytes and stdout."""
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-Sc", _WRAPPER_SOURCE, *map(str, command)], capture_output=True
    )
    if process.returncode:
        raise SystemExit(process.stderr.decode())
    output, _, kilobytes = process.stdout.rpartition(b"\0")
    return time.perf_counter() - start_time, int(kilobytes) * 1024 / 1e6, output
