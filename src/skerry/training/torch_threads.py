"""PyTorch's thread count.

Its threads synchronise after every kernel. When another program occupies a core, each wait lasts a
scheduler time slice, and small kernels run tens of times slower than on one thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from time import perf_counter

import torch

MAX_TRACE_THREADS = 4
"""The largest thread count that the small kernels of a trace can use."""

# PyTorch's random state and thread count belong to the process, so one learner works at a time.
_LOCK = RLock()
_saved_thread_counts: list[int] = []


@contextmanager
def lock_torch_state(thread_count: int | None) -> Iterator[None]:
    """Lock PyTorch and set `thread_count`; restore its random state and thread count on exit."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with _LOCK, torch.random.fork_rng(gpus):
        _saved_thread_counts.append(torch.get_num_threads())
        try:
            set_thread_count(thread_count)
            yield
        finally:
            torch.set_num_threads(_saved_thread_counts.pop())


def set_thread_count(thread_count: int | None) -> None:
    """Set the thread count inside `lock_torch_state`.

    It is capped at the count that was set outside the lock, which None selects.
    """
    count = min(thread_count or _saved_thread_counts[0], _saved_thread_counts[0])
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


class ThreadCountTuner:
    """Times each step, and enables multithreading only while it makes steps faster.

    It is only for traces that are bit-identical for any thread count, so that timing cannot change
    a result.
    """

    MAX_LOST_SECONDS = 0.01
    """Time lost to multithreading after which it is disabled."""
    RETRY_DELAY_SECONDS = 0.5

    def __init__(self) -> None:
        self._single_thread_seconds = self._lost_seconds = self._retry_time = self._start_time = 0.0
        self._sample_count = 0

    def __enter__(self) -> None:
        self._start_time = perf_counter()
        self._multithreaded = self._sample_count >= 4 and self._start_time > self._retry_time
        set_thread_count(MAX_TRACE_THREADS if self._multithreaded else 1)

    def __exit__(self, *_: object) -> None:
        elapsed = perf_counter() - self._start_time
        if not self._multithreaded:
            self._single_thread_seconds = (
                min(self._single_thread_seconds, elapsed) if self._sample_count else elapsed
            )
            self._sample_count += 1
            return
        self._lost_seconds = max(
            -2 * self.MAX_LOST_SECONDS, self._lost_seconds + elapsed - self._single_thread_seconds
        )
        if self._lost_seconds > self.MAX_LOST_SECONDS:
            self._lost_seconds = 0.0
            self._retry_time = self._start_time + elapsed + self.RETRY_DELAY_SECONDS
