"""Limiting the BLAS threads that NumPy's matrix products use."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


def limit_blas_threads(*, large: bool = False) -> AbstractContextManager[Any]:
    """Limit BLAS to one thread, or to its initial thread count if `large` is set.

    BLAS threads busy-wait. They gain little on small products, and are ten times slower when
    another process competes for a core.
    """
    controller, max_threads = _get_blas_controller()
    return controller.limit(limits=max_threads if large else 1)


@cache
def _get_blas_controller() -> tuple[ThreadpoolController, int]:
    controller = ThreadpoolController().select(user_api="blas")
    return controller, max((library["num_threads"] for library in controller.info()), default=1)
