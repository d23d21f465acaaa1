"""Settings for a forecast's origins, and for the inputs that are known ahead besides NWP."""

import re
from typing import Annotated

from pydantic import AfterValidator

from skerry.config.settings import CommaSeparated, Names, Settings


def _normalize_times(texts: tuple[str, ...]) -> tuple[str, ...]:
    times = set()
    for text in texts:
        if not (match := re.fullmatch(r"([01]?\d|2[0-3])(?::([0-5]\d)(?::00)?)?", text)):
            raise ValueError("write times of day from 00:00 to 23:59, such as 00:00,12:00")
        times.add(f"{int(match[1]):02}:{match[2] or '00'}")
    return tuple(sorted(times))


class FutureInputSettings(Settings):
    origin_times: Annotated[tuple[str, ...], CommaSeparated, AfterValidator(_normalize_times)] = ()
    """Forecast only from these times of day, such as 00:00,12:00. They are in UTC if the data's
    times have offsets.
    """

    future_covariates: Names = ()
    """Columns that are known ahead, such as a planned treatment. A prediction reads them from the
    rows after the last observation.
    """

    holidays: Annotated[str, AfterValidator(str.upper)] | None = None
    """Use the public holidays of this country or subdivision as inputs: an ISO 3166 code such as
    CN or DE-BY.
    """
