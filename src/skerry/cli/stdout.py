"""Silent exit when the reader of standard output closes it, as `head` does."""

import errno
import io
import os
import select
import sys
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress

SIGPIPE_EXIT_STATUS = 141  # 128 + SIGPIPE, which shells report for other programs
_CLOSED_PIPE_ERRNO = errno.EINVAL if os.name == "nt" else errno.EPIPE


class _StandardOutput(io.FileIO):
    """Records a broken pipe on stdout, to distinguish it from one on a socket or subprocess."""

    is_broken = False

    def write(self, data: Buffer, /) -> int:
        if self.is_broken:  # Python flushes once more at exit.
            return memoryview(data).nbytes
        try:
            return super().write(data)
        except OSError as error:
            self.is_broken = error.errno in (errno.EPIPE, _CLOSED_PIPE_ERRNO)
            raise


def _is_native_write_error(error: BaseException, stdout: io.FileIO) -> bool:
    """Return whether `error` is a broken pipe on `stdout` from native code.

    Polars writes to the file descriptor directly, and raises an OSError without an errno.
    """
    cause = error if isinstance(error, OSError) else error.__context__
    if not isinstance(cause, OSError) or cause.errno or "pipe" not in str(cause):
        return False
    if not hasattr(select, "poll"):  # Windows
        return True
    poller = select.poll()
    poller.register(stdout, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


@contextmanager
def handle_closed_stdout() -> Iterator[None]:
    if sys.stdout is None:  # Started with the descriptor closed.
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    original, is_replaced = sys.stdout, sys.stdout is not sys.__stdout__
    if not isinstance(original, io.TextIOWrapper) or original.isatty() or is_replaced:
        yield
        return
    original.flush()
    raw = _StandardOutput(original.fileno(), "w", closefd=False)
    sys.stdout = stream = io.TextIOWrapper(
        io.BufferedWriter(raw),
        original.encoding,
        original.errors,
        line_buffering=bool(original.line_buffering or original.write_through),
    )
    try:
        yield
        stream.flush()
    except BaseException as error:
        # Libraries and commands turn the failed write into exceptions of their own.
        if raw.is_broken or _is_native_write_error(error, raw):
            raw.is_broken = True
            raise SystemExit(SIGPIPE_EXIT_STATUS) from None
        with suppress(OSError):
            stream.flush()
        raise
