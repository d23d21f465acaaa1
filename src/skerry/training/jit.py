"""Just-in-time compilation with Numba."""

from collections.abc import Callable
from typing import Any

from numba import njit

Function = Callable[..., Any]


def create_jit_decorator(**options: Any) -> Callable[[Function], Function]:
    """Return an `njit` decorator with `options` that releases the GIL and caches on disk."""

    def compile_function(function: Function) -> Function:
        try:
            return njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        except RuntimeError:  # Neither the package nor the user's cache directory is writable.
            return njit(nogil=True, error_model="numpy", **options)(function)

    return compile_function
