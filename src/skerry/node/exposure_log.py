"""Digests of the cells that each run summed over, stored in a node's exposures directory."""

import time
from pathlib import Path

from skerry.config import Job
from skerry.datasets.base import Split
from skerry.errors import SkerryError
from skerry.protocol.exposure import EarlierRun, ExposureHistory
from skerry.protocol.messages import JobProposal
from skerry.storage.serialization import Arrays, CorruptFileError, State, unpack_state, write_state
from skerry.tasks import create_task

_FORMAT_VERSION = 1


class ExposureLog:
    """One run's view of the log. It is stored outside runs/, which owners may delete."""

    def __init__(self, node_directory: Path, run_id: str, proposal: JobProposal, job: Job) -> None:
        self._directory = node_directory / "exposures"
        self._run_id, self._job = run_id, job
        self._owner_keys = sorted(key[:16] for key in proposal.owners.values())
        self.is_recorded = self._get_path(run_id).exists()

    def build_history(self, differencing_accepted: bool) -> ExposureHistory:
        paths = self._directory.glob("*.safetensors")
        entries = {path.stem: self._load_entry(path) for path in paths if path.stem != self._run_id}
        runs = [
            EarlierRun(
                run_id,
                len(next(iter(entry["digests"].values()))),
                len(set(entry["owner_keys"]).difference(self._owner_keys)),
            )
            for run_id, entry in entries.items()
        ]
        similar = [entry for entry in entries.values() if entry["problem"] == self._task_key]
        latest = max(similar, key=lambda entry: entry["time"], default={})
        return ExposureHistory(
            runs=runs,
            split_dates=latest.get("split_dates"),
            differencing_accepted=differencing_accepted,
        )

    def load_digests(self, run_id: str) -> Arrays:
        path = self._get_path(run_id)
        return self._load_entry(path)["digests"] if path.exists() else {}

    def save_digests(self, digests: Arrays, split: Split) -> None:
        dates = create_task(self._job).splitter.get_split_dates(split)
        entry = {
            "format": _FORMAT_VERSION,
            "time": time.time(),
            "problem": self._task_key,
            "owner_keys": self._owner_keys,
            "split_dates": dates and [date.isoformat() for date in dates],
            "digests": digests,
        }
        self._directory.mkdir(mode=0o700, exist_ok=True)
        write_state(self._get_path(self._run_id), entry)
        self.is_recorded = True

    @property
    def _task_key(self) -> list[str]:
        return [str(self._job.task), *self._job.target]

    def _get_path(self, run_id: str) -> Path:
        return self._directory / f"{Path(run_id).name}.safetensors"

    @staticmethod
    def _load_entry(path: Path) -> State:
        try:
            entry = unpack_state(path.read_bytes())
        except ValueError as error:
            advice = "Restore it from a backup: without it, jobs are not compared with that run."
            raise CorruptFileError(path, str(error), advice) from None
        if entry["format"] > _FORMAT_VERSION:
            raise SkerryError(f"{path} was written by a newer Skerry. Upgrade to use it.")
        return entry
