"""A client for a served model, with the same interface as a local one."""

import io
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import polars as pl

from skerry.client.connection import HubConnection
from skerry.client.profile import Invite, create_client_context
from skerry.config import Job
from skerry.config.distribution import Numbers
from skerry.data import names
from skerry.data.auxiliary_inputs import InputSources
from skerry.data.nwp_io.serialization import append_input_rows
from skerry.data.resampling import Frequency
from skerry.data.table import ROW_COLUMN, SITE_COLUMN, TIME_COLUMN, Table
from skerry.data.time_cutoff import AsOf
from skerry.errors import SkerryError, warn_user
from skerry.inference.as_of import TrainingEnd, get_grid_end_time
from skerry.inference.auxiliary_inputs import reject_grid_inputs
from skerry.inference.distribution_request import apply_distribution_request
from skerry.inference.input_reader import DEFAULT_OWNER_NAME, InputReader
from skerry.protocol.jobs import parse_remote_job
from skerry.protocol.models import ARROW_MEDIA_TYPE, ModelSchema, decode_notes_header
from skerry.tasks import create_task

_NWP_MARGIN_STEPS = 12


class ServedModel:
    """Reads data locally, and sends only the model's input columns.

    It is pinned to the version that was current when it was created.
    """

    def __init__(
        self,
        connection: HubConnection,
        name: str,
        version: int | None = None,
        **reader_options: Any,
    ) -> None:
        self._connection, self._path = connection, f"/models/{quote(name, safe='')}"
        params = {"version": version} if version else {}
        self.schema = ModelSchema(
            **connection.send_with_retries("GET", self._path, params=params).json()
        )
        self.job = parse_remote_job(self.schema.job).replace(**reader_options)
        self.task = create_task(self.job)
        self._training_end = TrainingEnd(*self.schema.training_end or ())
        owners = ({*self.schema.owners} - {DEFAULT_OWNER_NAME}) | {*self.schema.personal}
        self._input_reader = InputReader(
            self.job, self.schema.usual, self.task.capabilities.is_timed, owners
        )

    @classmethod
    def at(cls, url: str, name: str, *, key: str, authority: str | Path | None = None) -> Self:
        """Connect to the model `name` on `skerry serve` or a hub, with the API `key`.

        `authority` is the path of a PEM certificate to trust instead of the public authorities.
        """
        try:
            authority_pem = Path(authority).read_text(encoding="ascii") if authority else ""
            create_client_context(authority_pem)
        except (OSError, ValueError) as error:
            raise SkerryError(
                f"Cannot use the authority {authority}: {error}. Give a PEM file, such as ca.pem."
            ) from None
        invite = Invite.model_construct(
            url=url.rstrip("/"), authority=authority_pem, token=key.strip()
        )  # type: ignore[call-arg]
        return cls(HubConnection(invite), name)

    def predict(
        self,
        source: Any,
        *,
        nwp: Any = None,
        site_metadata: Any = None,
        quantiles: Numbers | None = None,
        exceedance: Numbers | None = None,
        as_of: AsOf = None,
    ) -> Any:
        """Return the same predictions as `Run.predict` for the files or frames in `source`."""
        job = apply_distribution_request(self.job, quantiles, exceedance)
        if self.task.capabilities.is_gridded:
            from skerry.client import grid_requests

            reject_grid_inputs(nwp, site_metadata)
            until = get_grid_end_time(self.job, as_of, self._training_end) or self.job.data_until
            return grid_requests.request_grid_forecast(
                self._connection,
                self._path,
                self.schema,
                self.job.replace(data_until=until),
                source,
            )
        tables = self.read(InputSources(source, nwp, site_metadata), as_of)
        return self.task.predict_input(tables, partial(self.apply, job=job))

    def read(self, source: Any, as_of: AsOf = None) -> dict[str, Table]:
        return self._input_reader.read_tables_as_of(source, as_of, self._training_end)

    def apply(self, tables: Mapping[str, Table], job: Job | None = None) -> pl.DataFrame:
        return self.task.gather_predictions(
            tables, partial(self._request_predictions, job or self.job)
        )

    def _request_predictions(self, job: Job, owner: str, table: Table) -> pl.DataFrame:
        event_columns = (
            names.find_existing_columns(self.job.required_columns, table.column_types)
            if self.job.event
            else ()
        )
        required_columns = {
            SITE_COLUMN,
            ROW_COLUMN,
            TIME_COLUMN,
            *self.schema.columns,
            *event_columns,
        }
        frame = table.frame[[name for name in table.frame.columns if name in required_columns]]
        frame = self.task.select_request_rows(frame)
        if table.nwp or table.site_attributes is not None:
            step = timedelta(seconds=Frequency.parse(self.job.every or "1h").seconds)
            margin = timedelta(days=1) + _NWP_MARGIN_STEPS * step
            frame = append_input_rows(frame, table, margin, self.job.lookback == "0")
        if table.utc and TIME_COLUMN in frame:
            frame = frame.with_columns(pl.col(TIME_COLUMN).dt.replace_time_zone("UTC"))
        body = io.BytesIO()
        frame.write_ipc_stream(body, compat_level=pl.CompatLevel.oldest())
        response = self._connection.send_request(
            "POST",
            f"{self._path}/predict",
            params={"owner": owner, "version": self.schema.version}
            | {
                name: ",".join(map(str, getattr(job, name))) or "none"
                for name in ("quantiles", "exceedance")
            },
            headers={"Content-Type": ARROW_MEDIA_TYPE, "Accept": ARROW_MEDIA_TYPE},
            content=body.getvalue(),
        )
        for note in decode_notes_header(response.headers):
            warn_user(note)
        return self.task.merge_response(pl.read_ipc_stream(response.content), table)
