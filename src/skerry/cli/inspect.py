"""The `skerry inspect` command."""

from collections.abc import Iterable
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.table import Column, Table

from skerry.cli.options import add_setting_options
from skerry.config.reader_options import ReaderOptions
from skerry.errors import format_list

if TYPE_CHECKING:
    from skerry.data.summary_schema import ColumnSummary, SourceSummary

MAX_OWNER_COUNT = 50


@add_setting_options(ReaderOptions)
def inspect_data(
    *paths: Annotated[Path, Parameter(help="Files, folders, or the URL of a Zarr store.")],
    json: Annotated[bool, Parameter(help="Print JSON.", negative=())] = False,
    **settings: Any,
) -> None:
    from skerry.data.summary import summarize_source

    summary = summarize_source(paths, ReaderOptions.of(**settings))
    if json:
        print(dumps(summary, indent=2))
    else:
        _print_summary(summary)


def _print_summary(summary: SourceSummary) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200

    def print_line(text: str) -> None:
        console.print(sanitize_for_console(text, console), soft_wrap=True)

    def print_table(titles: str, rows: Iterable[Iterable[Any]]) -> None:
        right_aligned_titles = {"sites", "rows", "steps", "values", "mean", "min", "max"}
        columns = (
            Column(
                title, overflow="fold", justify="right" if title in right_aligned_titles else "left"
            )
            for title in titles.split()
        )
        table = Table(*columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*(sanitize_for_console(_format_cell(value), console) for value in row))
        console.print("", table, "")

    time_range = (
        f"{_format_cell(summary['start'])} to {_format_cell(summary['end'])}"
        if summary["start"]
        else "no time"
    )
    print_line(f"Files: {len(summary['files']):,}. Owners: {len(summary['owners']):,}.")
    owners, columns = (
        list(summary["by_owner"].items())[:MAX_OWNER_COUNT],
        summary["columns"].items(),
    )
    statistic_keys = ("unit", "count", "mean", "min", "max")
    if is_grid := "latitude" in owners[0][1]:
        print_line(f"Steps: {summary['rows']:,}, {time_range}.")
        keys = ["rows", "step", "start", "end", "latitude", "longitude"]
        titles = "owner steps step start end latitudes longitudes"
        print_table(
            titles, ([Path(owner).name, *map(details.get, keys)] for owner, details in owners)
        )
    else:
        print_line(f"Rows: {summary['rows']:,}, {time_range}.")
        keys = ["rows", "step", "start", "end", "clock"]
        titles = "owner sites rows step start end clock"
        print_table(
            titles,
            ([owner, len(details["sites"]), *map(details.get, keys)] for owner, details in owners),
        )
    if len(summary["owners"]) > MAX_OWNER_COUNT:
        print_line(f"These are the first {MAX_OWNER_COUNT} owners; --json lists all.")
    print_table(
        f"{'variable channels' if is_grid else 'column kind'} unit values mean min max",
        (
            [name, _format_column_type(details), *map(details.get, statistic_keys)]
            for name, details in columns
        ),
    )
    files_by_flags: dict[str, list[str]] = {}
    for file in summary["files"]:
        flags = (f"--{name.replace('_', '-')} {value!r}" for name, value in file["assumed"].items())
        files_by_flags.setdefault(" ".join(flags), []).append(Path(file["name"]).name)
    for flags_text, filenames in files_by_flags.items():
        if flags_text:
            print_line(f"Read {format_list(filenames, 3)} as with: {flags_text}")
    for note in summary["notes"]:
        print_line(f"Note: {note}")


def _format_column_type(column: ColumnSummary) -> str:
    if "channels" not in column:
        return column["kind"]
    return format_list(column["channels"], 4) + " (static)" * column["static"]


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        return "{count} from {first:g} to {last:g}".format(**value)
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    text = value or ""
    is_time = len(text) == 19 and text[10] == "T" and text.endswith(":00")
    return text[:16].replace("T", " ") if is_time else text


def sanitize_for_console(text: str, console: Console) -> str:
    """Replace control characters in `text`, and characters that `console` cannot encode, with ?."""
    text = "".join(char if char.isprintable() else "?" for char in text)
    return text.encode(console.encoding, "replace").decode(console.encoding)
