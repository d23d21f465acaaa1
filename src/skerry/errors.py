"""User-facing exceptions and warnings, and helpers for their messages."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

MAX_MESSAGE_LENGTH, MAX_QUOTED_LENGTH = 3000, 200
_PACKAGE_DIRECTORY = str(Path(__file__).parent)
_collected_notes: ContextVar[list[str] | None] = ContextVar("collected_notes", default=None)


class SkerryError(Exception):
    """A problem that the user can fix. The message says where it is and what to do."""

    code = ""
    """The API error code, for errors that a client must distinguish."""

    def __str__(self) -> str:
        # A message may quote an input of any size.
        return shorten_text(super().__str__(), MAX_MESSAGE_LENGTH)


class UnknownColumnError(SkerryError):
    """A setting names no single column. The message lists columns; `summary` does not."""

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary


class InsufficientHistoryError(SkerryError):
    """None of an owner's sites has enough history to predict from."""

    code = "too short"


class SkerryWarning(UserWarning):
    """A note on input that was converted, skipped or suspect, in a call that still succeeded."""


def warn_user(message: str) -> None:
    """Add `message` to the enclosing `collect_notes`, or else issue it as a SkerryWarning."""
    message = shorten_text(message, MAX_MESSAGE_LENGTH)
    if (notes := _collected_notes.get()) is None:
        warnings.warn(message, SkerryWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
    elif message not in notes:
        notes.append(message)


@contextmanager
def collect_notes() -> Iterator[list[str]]:
    """Yield a list that receives each distinct `warn_user` message of the current thread."""
    notes: list[str] = []
    with _collected_notes.set(notes):
        yield notes


def shorten_text(text: str, max_length: int = MAX_QUOTED_LENGTH) -> str:
    """Return `text`, with its middle left out if it is longer than `max_length`."""
    kept_length = (max_length - 3) // 2
    return text if len(text) <= max_length else f"{text[:kept_length]}...{text[-kept_length:]}"


def format_list(names: Iterable[str], max_count: int = 20) -> str:
    """Join `names` with commas, truncated after `max_count` items."""
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(map(shorten_text, names[:max_count])) + suffix


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return ' Did you mean ...?' if one of `candidates` is similar to `name`, else ''."""
    if len(name) > MAX_QUOTED_LENGTH:  # difflib is quadratic in the length
        return ""
    folded = {other.casefold(): other for other in candidates}
    matches = get_close_matches(name.casefold(), folded, cutoff=0.65)
    # Transposed letters are the commonest typo, and difflib scores them low.
    matches.sort(key=lambda other: sorted(other) != sorted(name.casefold()))
    return f" Did you mean {folded[matches[0]]!r}?" if matches else ""


def require_dependency(module: str, extra: str, purpose: str) -> None:
    """Raise SkerryError with the install command for `extra` if `module` is not installed."""
    if find_spec(module) is None:
        raise SkerryError(
            f"{purpose} needs {module}, which is not installed. "
            f'In a clone of Skerry, run: pip install ".[{extra}]"'
        )
