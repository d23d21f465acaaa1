"""Request size limits and per-caller rate limits."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

from fastapi import HTTPException
from limits import RateLimitItemPerMinute, storage, strategies
from pydantic import PositiveFloat, PositiveInt

from skerry.config.settings import Settings

MAX_CONCURRENT_CALLS = 64
MAX_COLUMN_COUNT, MAX_SITE_COUNT, MAX_CELL_BYTES = 5_000, 1_000, 1_000
MAX_CELLS_PER_ROW, MAX_STEPS_PER_ROW = 100, 5
"""Multiples of `max_rows` that limit a request's cells and the time steps of its windows."""
MAX_DECOMPRESSION_RATIO = 8
"""The limit on the decompressed size, as a multiple of `max_body_mb`."""


class ServingLimits(Settings):
    max_calls: PositiveInt = 6000
    """Maximum prediction requests per minute for one member or key."""

    max_rows: PositiveInt = 100_000
    """Maximum rows in one request."""

    max_body_mb: PositiveFloat = 32
    """Maximum size of a request body, in megabytes."""

    warm_models: PositiveInt = 16
    """Models to keep in memory."""

    max_connections: PositiveInt = 10_000
    """Maximum open connections. Beyond it, the busiest address or member loses its oldest."""


def enforce_size_limit(unit: str, size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"The call has over {limit:,} {unit}. Send it in smaller parts.")


def create_rate_limit_error(reason: str, seconds: float) -> HTTPException:
    retry_seconds = max(1, ceil(seconds))
    return HTTPException(
        429, f"{reason} Try again in {retry_seconds:,} s.", {"Retry-After": str(retry_seconds)}
    )


class RateLimiter:
    """Limits each caller's request rate and concurrency. Use it only from the event loop."""

    def __init__(self, calls_per_minute: int) -> None:
        self._rate = RateLimitItemPerMinute(calls_per_minute)
        self._windows = strategies.FixedWindowRateLimiter(storage.MemoryStorage())
        self._active_calls: Counter[str] = Counter()

    @contextmanager
    def acquire_slot(self, caller: str) -> Iterator[None]:
        if not self._windows.hit(self._rate, caller):
            reset_time = self._windows.get_window_stats(self._rate, caller).reset_time
            reason = f"The limit is {self._rate.amount:,} calls a minute."
            raise create_rate_limit_error(reason, reset_time - time.time())
        if self._active_calls[caller] >= MAX_CONCURRENT_CALLS:
            raise create_rate_limit_error(f"The limit is {MAX_CONCURRENT_CALLS} calls at once.", 1)
        self._active_calls[caller] += 1
        try:
            yield
        finally:
            self._active_calls[caller] -= 1
