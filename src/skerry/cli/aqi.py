"""The `skerry aqi` command."""

import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from skerry.cli.options import add_setting_options
from skerry.cli.run import BooleanFlag
from skerry.config.reader_options import ReaderOptions
from skerry.errors import SkerryError


@add_setting_options(ReaderOptions)
def add_aqi_columns(
    *paths: Annotated[Path, Parameter(help="Files or folders of pollutants.")],
    out: Annotated[
        Path | None, Parameter(help="A .csv or .parquet file. Else CSV goes to standard output.")
    ] = None,
    overwrite: Annotated[
        BooleanFlag,
        Parameter(help="Replace --out even if it is not an unmodified output of this command."),
    ] = False,
    **settings: Any,
) -> None:
    from skerry.cli import output
    from skerry.data.aqi_export import annotate_with_aqi

    options = ReaderOptions.of(**settings)
    if not options.standard:
        raise SkerryError("Choose an index: --standard us, india, china or china-2012.")
    destination = output.validate_destination(out, paths, command="aqi", overwrite=overwrite)
    frame, notes = annotate_with_aqi(paths, options)
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
    output.write_output(frame, destination)
