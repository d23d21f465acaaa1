"""The amount of data that a federation has exchanged."""

from skerry.storage.records import Record


class TrafficSummary(Record, id="federation.traffic"):
    bytes_up: dict[str, dict[str, int]]
    """Reply bytes by the step's `discloses` text, then by owner."""
    bytes_down: int
    """Argument bytes, summed over all recipients."""
    round_count: int
