"""Reading the TOML and JSON files that users edit, in bounded time and memory.

The functions raise OSError, or ValueError with a short reason. The caller names the file.
"""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from skerry.config.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_TOTAL_VALUES
from skerry.errors import shorten_text

# Closing quotes are optional, so that an unterminated string is scanned only once.
_STRING_OR_COMMENT_PATTERN = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_DEEP_DOTTED_KEY_PATTERN = re.compile(rf"\.(?:[\w \t-]++\.){{{MAX_DEPTH}}}")
_MAX_DEPTH_MESSAGE = f"It is nested over {MAX_DEPTH} levels deep. Use flat keys and lists."


def read_toml(path: Path) -> dict[str, object]:
    try:
        return tomllib.loads(_read_document(path))
    except tomllib.TOMLDecodeError as error:  # Its message may quote a key of any length.
        raise ValueError(shorten_text(str(error))) from None


def read_json(path: Path) -> Any:
    return json.loads(_read_document(path))


def _read_document(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"It is larger than {MAX_FILE_BYTES >> 20} MiB. Shorten its lists.")
    text = content.decode("utf-8-sig")
    _validate_structure(_STRING_OR_COMMENT_PATTERN.sub("_", text))
    return text


def _validate_structure(skeleton: str) -> None:
    """Reject excessive size or nesting in `skeleton`, a document without strings and comments.

    The parsers recurse on brackets, and tomllib is quadratic in a dotted key's length.
    """
    if sum(map(skeleton.count, ",=[{")) > MAX_TOTAL_VALUES:
        raise ValueError(f"It holds over {MAX_TOTAL_VALUES:,} values. Shorten its lists.")
    if _DEEP_DOTTED_KEY_PATTERN.search(skeleton):
        raise ValueError(_MAX_DEPTH_MESSAGE)
    depth = 0
    for bracket in re.finditer(r"[\[\]{}]", skeleton):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_DEPTH:
            raise ValueError(_MAX_DEPTH_MESSAGE)
        if depth < 0:  # The parser stops here with a syntax error.
            return
