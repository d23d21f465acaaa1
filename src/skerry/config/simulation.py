"""Settings that apply only in simulation."""

from typing import Self

from pydantic import PositiveInt, model_validator

from skerry.config.settings import Settings


class SimulationSettings(Settings):
    owners: PositiveInt | None = None
    """Group all sites into this many owners, in the order of their names."""

    cluster: str | None = None
    """Run on Dask: local, or the address of a scheduler that you trust."""

    workers: PositiveInt | None = None
    """The number of worker processes in a local cluster. By default one per core."""

    shares: PositiveInt | None = None
    """On a cluster, the number of shards that owners are partitioned into. At most this many
    workers are busy.
    """

    @model_validator(mode="after")
    def _validate_workers(self) -> Self:
        if self.workers and self.cluster != "local":
            raise ValueError("workers needs cluster set to local")
        return self
