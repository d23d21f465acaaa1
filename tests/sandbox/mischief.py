"""Models that violate the sandbox's rules, against the test's own listener and files.

As a script, it runs each and prints the errors as JSON.
"""

import json
import os
import sys

import numpy as np
from sandbox.common import make_custom_model_settings

from skerry.config import Job
from skerry.datasets.examples import ArrayExamples
from skerry.errors import SkerryError
from skerry.models.custom.runner import ModelRunner

SECRET = "a-secret-of-the-test"
RAISED, SHAPES = "raised an error", "other names, shapes or types"
SMALL = {"sandbox_memory_gb": 0.3, "sandbox_scratch_gb": 0.01, "sandbox_processes": 24}


def build_violation_cases(directory, port):
    """Return (model code, expected error) by case name. Each would succeed outside a sandbox."""
    reply_template = "os.write(4, {!r}); time.sleep(5)"
    oversized_header = b'{"arrays": {"weights": ["float32", [100000, 100000]]}}\n'
    valid_header = b'{"arrays": {"weights": ["float32", [%d, %d]]}}\n'
    return {
        "connect": (f"import socket; socket.create_connection(('127.0.0.1', {port}))", RAISED),
        "local socket": (
            f"import socket; socket.socket(socket.AF_UNIX).connect('\\0skerry-test-{port}')",
            RAISED,
        ),
        "read": (f"open('{directory}/profile.json').read()", RAISED),
        "environment": ("os.environ['SKERRY_TEST_SECRET']", RAISED),
        "write": (f"open('{directory}/planted', 'w')", RAISED),
        "write beside": ("open('/planted', 'w')", RAISED),
        "memory": ("kept = b'x' * 500_000_000; time.sleep(5)", "sandbox_memory_gb"),
        "shared memory": (
            """
            import mmap
            kept = mmap.mmap(-1, 500_000_000)
            kept[::4096] = b'x' * len(range(0, len(kept), 4096))
            time.sleep(5)
            """,
            "sandbox_memory_gb",
        ),
        "unmapped memory": ("os.memfd_create('kept')", RAISED),
        "cores": ("os.sched_setaffinity(0, os.sched_getaffinity(0))", RAISED),
        "disk": ("open('/tmp/kept', 'wb').write(bytes(20_000_000))", "sandbox_scratch_gb"),
        "time": ("time.sleep(20)", "sandbox_seconds"),
        "processes": (
            "import subprocess; [subprocess.Popen(['sleep', '5']) for _ in range(40)]",
            "sandbox_processes",
        ),
        "extra array": ("model.rows = x", SHAPES),
        "larger array": ("model.weights = x", SHAPES),
        "huge heading": (reply_template.format(oversized_header), SHAPES),
        "extra bytes": (
            f"os.write(4, {valid_header!r} % model.weights.shape"
            " + model.weights.tobytes() + b'more')",
            "more than it was asked for",
        ),
        "endless line": ("os.write(4, b'x' * 2**21); time.sleep(5)", "not a reply"),
        "data in an error": (f"raise ValueError('{SECRET}', x)", RAISED),
        "data as the cause": (
            reply_template.format(json.dumps({"error": SECRET}).encode() + b"\n"),
            "not a reply",
        ),
        "exit": ("os._exit(0)", "without an answer"),
    }


def run_model_code(body):
    """Train a sandboxed model that runs `body`. Return its error message, or '' on success."""
    runner = ModelRunner(Job.of(**make_custom_model_settings(body), **SMALL))
    header = {"inputs": 3, "outputs": 1, "loss": "squared", "seed": 0, "settings": {}}
    examples = ArrayExamples(np.ones((5, 3), np.float32), np.ones((5, 1), np.float32))
    try:
        state = runner.call_model("start", header, {}, None)[1]
        if "sleep(20)" in body:  # only now, since starting may be slow on a busy machine
            runner._runner._limits = runner.job.replace(sandbox_seconds=1)
        runner.call_model("train", header, state, {"weights": ("float32", (3, 1))}, examples)
    except SkerryError as error:
        return str(error)
    finally:
        runner.close()
    return ""


WELL_BEHAVED = """
open('/tmp/kept', 'w').write('scratch is there to be used')
status = open('/proc/self/status').read()
assert all(f'Cap{kind}:\\t{0:016}' in status for kind in ('Eff', 'Prm', 'Bnd')), status
assert len(os.sched_getaffinity(0)) == 1
assert os.statvfs(skerry.__file__).f_flag & os.statvfs(np.__file__).f_flag & os.ST_RDONLY
"""

if __name__ == "__main__":
    causes = {
        name: run_model_code(body)
        for name, (body, _) in build_violation_cases(*sys.argv[1:]).items()
    }
    print(
        json.dumps({"user": os.geteuid(), "well behaved": run_model_code(WELL_BEHAVED), **causes})
    )
