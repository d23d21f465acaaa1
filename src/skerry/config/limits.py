"""Size limits that every setting is checked against before anything parses it."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from os import PathLike
from typing import Any

from skerry.errors import shorten_text

MAX_FILE_BYTES = 16 * 2**20
MAX_DEPTH = 16
MAX_ITEMS = 100_000
MAX_ITEM_LENGTH = 4096
"""Characters in one name or path. A longer text must be a list joined by commas."""
MAX_DIGITS = 100
MAX_TOTAL_VALUES, MAX_TOTAL_CHARACTERS = 500_000, 5_000_000

# Each item of these costs a pass over the columns, the rows or a model's parameters.
ITEM_LIMITS = {
    **dict.fromkeys(["model", "beside", "time", "owner", "site", "long_form"], 100),
    **dict.fromkeys(["where", "event", "rolling", "private", "frozen", "levels"], 1000),
    **dict.fromkeys(["missing", "regions"], 10_000),
}
_CONDITION_SETTINGS = {"where", "event"}  # Their commas separate the values of one condition.
_SOURCE_CODE_SETTING = "code"  # It has a limit of its own, in bytes.
_INTEGER_BOUND = 10**MAX_DIGITS


def validate_sizes(settings: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return `settings` with iterators as tuples. Raise ValueError if a limit is exceeded."""
    if len(settings) > MAX_ITEMS:
        raise ValueError(f"There are over {MAX_ITEMS:,} settings. Remove the unknown ones")
    counter, validated = _SizeCounter(), {}
    for name, value in settings.items():
        if isinstance(value, Iterator):
            value = tuple(islice(value, MAX_ITEMS + 1))
        try:
            counter.add_setting(name, value)
        except ValueError as error:
            raise ValueError(f"Bad {shorten_text(str(name), 60)}: {error}") from None
        validated[name] = value
    return validated


class _SizeCounter:
    def __init__(self) -> None:
        self._value_count = self._character_count = 0

    def add_setting(self, name: Any, value: Any) -> None:
        item_count = self._count_items(value, 0, is_code=name == _SOURCE_CODE_SETTING)
        if name in _CONDITION_SETTINGS:
            _validate_item_count(item_count, MAX_ITEMS)
            item_count = len(value) if _is_container(value) else 1
        _validate_item_count(item_count, ITEM_LIMITS.get(name, MAX_ITEMS))

    def _count_items(self, value: Any, depth: int, is_code: bool) -> int:
        """Return the length of the list that `value` stands for, once split at commas."""
        self._value_count += 1
        if self._value_count > MAX_TOTAL_VALUES:
            raise ValueError(f"the settings hold over {MAX_TOTAL_VALUES:,} values. Remove some")
        if isinstance(value, str | PathLike):
            return self._count_text_items(str(value), is_code)
        if isinstance(value, int) and abs(value) >= _INTEGER_BOUND:
            raise ValueError(f"it has over {MAX_DIGITS} digits. Use a smaller number")
        if not _is_container(value):
            return 1
        if depth >= MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} levels deep. Use a flat list")
        _validate_item_count(len(value), MAX_ITEMS)
        if isinstance(value, Mapping):
            for child in chain(value, value.values()):
                self._count_items(child, depth + 1, is_code)
            return len(value)
        return sum(self._count_items(child, depth + 1, is_code) for child in value)

    def _count_text_items(self, text: str, is_code: bool) -> int:
        self._character_count += len(text)
        if self._character_count > MAX_TOTAL_CHARACTERS:
            raise ValueError(
                f"the settings hold over {MAX_TOTAL_CHARACTERS:,} characters. Remove some"
            )
        is_long = len(text) > MAX_ITEM_LENGTH and not is_code
        if is_long and max(map(len, text.split(","))) > MAX_ITEM_LENGTH:
            raise ValueError(f"an item has over {MAX_ITEM_LENGTH:,} characters. Shorten it")
        return text.count(",") + 1


def _is_container(value: Any) -> bool:
    # A NumPy array of no dimensions is a Collection that has no length.
    is_collection = isinstance(value, Collection) and not isinstance(value, str)
    return is_collection and getattr(value, "ndim", 1) != 0


def _validate_item_count(item_count: int, limit: int) -> None:
    if item_count > limit:
        raise ValueError(f"it has over {limit:,} items. List fewer")
