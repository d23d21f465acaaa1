"""A loopback-only network namespace for Dask, which probes for the machine's own address."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def isolate_network():
    """Run this thread and its new threads and processes in a new network namespace, if root."""
    if sys.platform != "linux" or os.geteuid():
        yield
        return
    with Path("/proc/thread-self/ns/net").open() as original_namespace:
        os.unshare(os.CLONE_NEWNET)
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)
