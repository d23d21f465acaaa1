"""A known table in a random layout is read as that table, or refused."""

from datetime import datetime, timedelta

from hypothesis import event, given, settings
from hypothesis import strategies as st

from skerry.config.reader_options import ReaderOptions
from skerry.data import read_dataset
from skerry.data.table import SITE_COLUMN, TIME_COLUMN
from skerry.errors import SkerryError

# Column names and strftime formats, with | between columns.
DATE_FORMATS = [
    *(("date", text) for text in ("%F", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%y")),
    ("year|month|day", "%Y|%m|%d"),
    ("Aasta|Kuu|Päev", "%Y|%-m|%-d"),
    ("d|m|y", "%d|%m|%Y"),
    ("Year|DOY", "%Y|%j"),
]
CLOCK_FORMATS = [("time", "%H:%M"), ("Klo", "%T"), ("hhmm", "%H%M"), ("h|n", "%-H|%-M")]
TITLES = [[], ["Report"], ["# Made by a logger, version 2", "#"], ["lat|lon", "52.5|13.4", ""]]


@st.composite
def generate_export(draw):
    """Return the text of a file, the names of its values (or None) and its rows by site."""
    step = timedelta(minutes=draw(st.sampled_from([10, 60, 180, 1440])))
    start = datetime(2021, 1, 1) + timedelta(days=draw(st.integers(0, 400)))
    times = [start + i * step for i in range(draw(st.integers(15, 60)))]
    sites = draw(st.sampled_from([["A"], ["Oulu", "Turku"], ["101", "205", "307"]]))
    rng = draw(st.randoms(use_true_random=True))
    rows = [(s, t, rng.randrange(-40, 90) / 4, rng.randrange(60)) for s in sites for t in times]

    time_names, time_format = draw(st.sampled_from(DATE_FORMATS))
    if step.days == 0 and "|" not in time_format and draw(st.booleans()):
        time_format += " %H:%M"
    elif step.days == 0:
        clock_names, clock_format = draw(st.sampled_from(CLOCK_FORMATS))
        time_names, time_format = f"{time_names}|{clock_names}", f"{time_format}|{clock_format}"
    fields = [(time_names, "", time_format), ("temp|count", "°C|", "{2}|{3}")]
    if sites[1:]:
        site_name = draw(st.sampled_from(["station", "Asema"]))
        fields.insert(draw(st.integers(0, 2)), (site_name, "", "{0}"))
    header = "|".join(names for names, _, _ in fields)
    units = "|".join(units or "|" * names.count("|") for names, units, _ in fields)
    row_format = "|".join(text for _, _, text in fields)
    order = draw(st.sampled_from([rows, rows[::-1], sorted(rows, key=lambda row: row[1])]))
    header_lines = draw(st.sampled_from([[header], [header], [header, units], []]))
    lines = header_lines + [row[1].strftime(row_format).format(*row) for row in order]
    separator = draw(st.sampled_from([",", ";", "\t", "  "]))
    if separator == "  ":
        lines = ["|".join(cell.rjust(17) for cell in line.split("|")) for line in lines]
    lines = draw(st.sampled_from(TITLES)) + lines + draw(st.sampled_from([[], ["End"]]))
    return "\n".join(lines).replace("|", separator), bool(header_lines), rows


@settings(max_examples=50, deadline=None, derandomize=True)
@given(export=generate_export())
def test_reader_returns_the_table_or_refuses(tmp_path_factory, export):
    text, has_names, rows = export
    path = tmp_path_factory.getbasetemp() / "A.txt"
    path.write_text(text)
    try:
        table = read_dataset(path, ReaderOptions()).tables["A"]
    except SkerryError as error:
        event(f"refused: {str(error).split(': ')[1][-40:]}")
        # Only a missing name or an ambiguous date excuses a refusal.
        assert not has_names or "Say which" in str(error) or "in that order" in str(error)
        return
    value_columns = ["temp", "count"] if has_names else list(table.column_types)[-2:]
    assert table.frame.select(SITE_COLUMN, TIME_COLUMN, *value_columns).rows() == rows
