"""Drop blank, footer and invalid rows. All but blank rows are reported in the notes."""

import re
from functools import partial

import numpy as np
import polars as pl

from skerry.data import names
from skerry.data.dates import MICROSECONDS_PER_DAY
from skerry.data.header_detection import is_value_cell
from skerry.data.site_detection import is_label_column
from skerry.data.table import ROW_COLUMN, TIME_COLUMN, RawTable, format_count
from skerry.errors import SkerryError

_SUMMARY_ROW_PATTERN = (
    r"(grand )?totals?|sum|mean|average|avg|m[ai][xn](imum)?|summe|mittel|media|moyenne"
)
MAX_FOOTER_ROW_COUNT = 50


def drop_blank_rows(raw_table: RawTable) -> None:
    """Drop empty rows, and header rows repeated by file concatenation."""
    frame = raw_table.frame
    if any(column.dtype != pl.String and not column.null_count() for column in frame):
        return
    cells = {c.name: pl.col(c.name).str.strip_chars() for c in frame if c.dtype == pl.String}
    empty_checks = [pl.col(name).is_null() for name in frame.columns if name not in cells]
    empty_checks += [cell.fill_null("") == "" for cell in cells.values()]
    header_match_count = pl.sum_horizontal(0, *(cell == name for name, cell in cells.items()))
    should_drop = pl.all_horizontal(empty_checks) | (header_match_count > max(1, frame.width / 2))
    drop_mask = frame.lazy().select(should_drop).collect().to_series()
    raw_table.frame = frame.filter(~drop_mask) if drop_mask.any() else frame


def drop_footer_rows(raw_table: RawTable) -> None:
    """Drop trailing rows that are totals or single-cell comments."""
    frame, footer = raw_table.frame, list[str]()
    for row in reversed(frame[1:].tail(MAX_FOOTER_ROW_COUNT).rows() if frame.width > 1 else []):
        cells = [text for cell in row if cell is not None and (text := str(cell).strip())]
        is_comment = len(cells) == 1 and frame.width > 2 and not is_value_cell(cells[0])
        if not is_comment and not names.matches_pattern(cells[0], _SUMMARY_ROW_PATTERN):
            break
        # A site name in a row without measurements is data, not a footer.
        preceding_cells = frame[: frame.height - len(footer) - 1, 0].tail(1000).cast(pl.String)
        if (preceding_cells == cells[0]).sum() > 1:
            break
        footer.append(cells[0])
    if footer:
        raw_table.note_dropped_rows(len(footer), f"below the table: {footer[-1][:60]!r}")
        raw_table.frame = frame[: -len(footer)]


def _format_row_location(rows: pl.DataFrame, columns: list[str]) -> str:
    cells = rows[columns].row(0)
    text = " ".join(f"{x:.15g}" if isinstance(x, float) else str(x or "") for x in cells)
    return f"{text.strip()[:60]!r} in data row {rows[ROW_COLUMN][0] + 1:,}"


def drop_rows_without_time(raw_table: RawTable, columns: list[str], timed: bool) -> None:
    """Drop rows whose time `columns` could not be parsed, and raise if there are too many.

    If not `timed`, drop only comment and summary rows.
    """
    frame = raw_table.frame
    if not frame[TIME_COLUMN].null_count():
        return
    valid_rows = frame.filter(pl.col(TIME_COLUMN).is_not_null())
    invalid_rows = frame.filter(pl.col(TIME_COLUMN).is_null())
    is_interior = pl.col(ROW_COLUMN) < (valid_rows[ROW_COLUMN].max() or 0)
    cells = pl.exclude(ROW_COLUMN, TIME_COLUMN).cast(pl.String).str.strip_chars()
    first_row = valid_rows[:1].select(cells)
    value_columns = [pl.col(c.name) for c in first_row if any(map(is_value_cell, c.drop_nulls()))]
    word_masks = (column.cast(pl.String).str.contains(r"^\s*\p{L}") for column in value_columns)
    has_words = pl.sum_horizontal(0, *word_masks) > max(1, len(value_columns) / 2)
    has_number = pl.any_horizontal(cells.str.contains(r"^[-+]?[\d.,]*\d$")).fill_null(False)
    if (header_rows := invalid_rows.filter(is_interior, ~has_number, has_words)).height:
        raise SkerryError(
            f"Another table, with other columns, starts at "
            f"{_format_row_location(header_rows, columns)}. Give each table its own file."
        )
    is_summary = pl.any_horizontal(cells.str.contains(f"(?i)^({_SUMMARY_ROW_PATTERN})$"))
    is_comment = ~has_number | is_summary.fill_null(False)
    comment_rows, unparsed_rows = invalid_rows.filter(is_comment), invalid_rows.filter(~is_comment)
    if comment_rows.height:
        _validate_single_site(raw_table, comment_rows.filter(is_interior).select(cells).to_series())
        text = next(filter(None, comment_rows.select(cells).row(0)), "")[:60]
        raw_table.note_dropped_rows(comment_rows.height, f"with no data: {text!r}")
    if unparsed_rows.height and timed:
        count_text = format_count(unparsed_rows.height, "row")
        location = _format_row_location(unparsed_rows, columns)
        tolerated_count = valid_rows.height / 20
        if (
            unparsed_rows.filter(is_interior).height > tolerated_count + 1
            or unparsed_rows.height > tolerated_count + 10
            or not tolerated_count
        ):
            raise SkerryError(
                f"Cannot read the time of {count_text} out of {frame.height:,}, such as "
                f"{location}. Correct them, or check --time and --date-order."
            )
        raw_table.notes.append(f"Left out {count_text} with no readable time: {location}.")
    raw_table.frame = (
        valid_rows if timed else frame.remove(pl.col(TIME_COLUMN).is_null(), is_comment)
    )


def _validate_single_site(raw_table: RawTable, comments: pl.Series) -> None:
    """Reject stacked blocks whose titles, such as 'Station: Alta', name different sites."""
    is_label = partial(is_label_column, options=raw_table.options)
    if any(map(is_label, raw_table.list_data_columns())):
        return
    sites: dict[str, str] = {}
    for line in [*raw_table.leading_lines, *comments.drop_nulls()]:
        match = re.match(r'\W*(\w[\w ]*)[:=]\W*(\w[^,;|\t"]*)', line)
        if match and is_label(key := match[1].strip()):
            first_site = sites.setdefault(key, site := match[2].strip())
            if site != first_site and line not in raw_table.leading_lines:
                raise SkerryError(
                    f"It has a block of rows for {key} {first_site!r} and another for {site!r}. "
                    "Give each block its own file."
                )


def drop_time_outliers(raw_table: RawTable, columns: list[str]) -> None:
    """Reject or drop rows with a mistyped year, which would shift the time split boundaries."""
    while raw_table.options.stray_times != "keep" and raw_table.frame.height > 2:
        if np.ptp(raw_table.frame[TIME_COLUMN].to_numpy()) < np.timedelta64(299, "D"):
            return
        day = pl.col(TIME_COLUMN).to_physical() // MICROSECONDS_PER_DAY
        counts = raw_table.frame.lazy().group_by(day).len().sort(TIME_COLUMN).collect()
        days, row_counts = counts.to_numpy().T
        gaps = np.diff(days)
        if not len(gaps) or gaps.max() < 300:
            return
        outlier_mask = days > days[gaps.argmax()]
        outlier_mask ^= row_counts[outlier_mask].sum() > row_counts.sum() / 2
        fraction, day_count = row_counts[outlier_mask].sum() / row_counts.sum(), outlier_mask.sum()
        is_rare = fraction < 0.25 if day_count == 1 else fraction <= 0.05 and day_count <= 31
        if not is_rare or gaps.max() < min(np.ptp(days[~outlier_mask]), 20 * 365):
            return
        is_outlier = day.is_in(days[outlier_mask].tolist())
        message = (
            f"A gap of {format_count(round(gaps.max() / 365), 'year')} parts "
            f"{format_count(row_counts[outlier_mask].sum(), 'row')} from the rest: "
            f"{_format_row_location(raw_table.frame.filter(is_outlier), columns)}."
        )
        if raw_table.options.stray_times == "refuse":
            raise SkerryError(f"{message} Correct the year, or give --stray-times drop or keep.")
        raw_table.notes.append(f"{message} Left out.")
        raw_table.frame = raw_table.frame.filter(~is_outlier)
