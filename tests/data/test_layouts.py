"""The same table is read from many file formats and layouts."""

import gzip
import io
import zipfile
from datetime import datetime, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.config.reader_options import ReaderOptions
from skerry.data import read_dataset
from skerry.data.table import ROW_COLUMN, TIME_COLUMN
from skerry.errors import SkerryError

TIMES = [datetime(2024, 1, 20) + timedelta(hours=hour) for hour in range(30)]
TEMP = [hour / 2 - 3.25 for hour in range(30)]
RAIN = [None if hour % 7 == 3 else hour % 4 * 1.5 for hour in range(30)]
ROWS = [
    [f"{time:%Y-%m-%d %H:%M}", str(temp), "" if rain is None else str(rain)]
    for time, temp, rain in zip(TIMES, TEMP, RAIN, strict=True)
]


def format_csv(separator=",", names=("time", "Température", "rain"), cell="{}", rows=ROWS):
    return "".join(separator.join(map(cell.format, row)) + "\n" for row in [names, *rows] if row)


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_workbook(sheets, hidden_title=None):
    """Build a minimal xlsx file from `sheets`, a mapping of titles to rows."""
    namespace = "http://schemas.openxmlformats.org"
    relation = f"{namespace}/officeDocument/2006/relationships"
    members, sheet_elements, relationships = {}, "", ""
    for number, (title, rows) in enumerate(sheets.items(), 1):
        cell = '<c t="inlineStr"><is><t>{}</t></is></c>'.format
        cells = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
        members[f"xl/s{number}.xml"] = f"<worksheet><sheetData>{cells}</sheetData></worksheet>"
        state = "hidden" if title == hidden_title else "visible"
        sheet_elements += (
            f'<sheet name="{title}" state="{state}" sheetId="{number}" r:id="r{number}"/>'
        )
        relationships += (
            f'<Relationship Id="r{number}" Type="{relation}/worksheet" Target="s{number}.xml"/>'
        )
    main = f'<Relationship Id="r" Type="{relation}/officeDocument" Target="xl/workbook.xml"/>'
    members["_rels/.rels"] = f"<Relationships>{main}</Relationships>"
    members["xl/workbook.xml"] = (
        f'<workbook xmlns:r="{relation}"><sheets>{sheet_elements}</sheets></workbook>'
    )
    members["xl/_rels/workbook.xml.rels"] = f"<Relationships>{relationships}</Relationships>"
    return build_zip(members)


CLEAN_CSV = format_csv()
HEADER, BODY = CLEAN_CSV.split("\n", 1)
FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons": format_csv(";"),
    "tabs": format_csv("\t"),
    "bars": format_csv("|"),
    "decimal commas": format_csv(";").replace(".", ","),
    "quoted decimal commas": format_csv(cell='"{}"').replace(".", ","),
    "spaces before quotes": format_csv(", ", cell='"{}"'),
    "padded": format_csv(cell="  {:>16} "),
    "aligned, with blanks": format_csv("  ", cell="{:>16}"),
    "single spaces": format_csv(" ", rows=[[cell or "NA" for cell in row] for row in ROWS]),
    "windows line ends": CLEAN_CSV.replace("\n", "\r\n"),
    "old mac line ends": CLEAN_CSV.replace("\n", "\r"),
    "utf-8 with a mark": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": format_csv("\t").encode("utf-16"),
    "windows-1252": CLEAN_CSV.encode("cp1252"),
    "separate accents": CLEAN_CSV.replace("é", "e\u0301"),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "xlsx": build_workbook({"Notes": [["Read me"]], "Data": [["Title"], HEADER.split(","), *ROWS]}),
    "titles": f'Weather, by the hour\nSay "hello\nLatitude,56.4\nHeight,12\n\n{CLEAN_CSV}',
    "a table of titles": f"lat,lon,height\n52.5,13.4,38\n\n{CLEAN_CSV}",
    "commented names": f"# about\n#\n# {HEADER}\n\n{BODY}",
    "groups above": f"when,weather,\n{CLEAN_CSV}",
    "units below": f"{HEADER}\nUTC,°C,mm\n{BODY}",
    "units in cells": format_csv(rows=[[t, f"{temp} °C", rain] for t, temp, rain in ROWS]),
    "footer": f"{CLEAN_CSV}\n,,\nTotal,120,60\nSource: the agency\nEnd\n",
    "empty rows": format_csv(rows=[*ROWS[:5], [" "], ["", "", ""], *ROWS[5:]]),
    "empty columns": CLEAN_CSV.replace("\n", ",,\n"),
    "joined end to end": format_csv(rows=ROWS[:3]) + format_csv(rows=ROWS[3:]),
    "newest first": format_csv(rows=ROWS[::-1]),
    "a saved index": format_csv(
        names=["", *HEADER.split(",")], rows=[[i, *r] for i, r in enumerate(ROWS)]
    ),
    "missing words": format_csv(rows=[[cell or "No data" for cell in row] for row in ROWS]),
    "sentinels": format_csv(rows=[[cell or "-9999" for cell in row] for row in ROWS]),
}


def assert_expected_table(table):
    assert table.column_types == {"Température": "number", "rain": "number"}
    rows = table.frame.select(TIME_COLUMN, *table.column_types).rows()
    assert rows == list(zip(TIMES, TEMP, RAIN, strict=True))


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_file_variant_yields_same_table(read_table, variant):
    assert_expected_table(read_table(FILE_VARIANTS[variant])[0])


@given(
    separator=st.sampled_from(",;\t|"),
    cell=st.sampled_from(["{}", '"{}"', " {} "]),
    comma=st.booleans(),
    title=st.sampled_from(["", "Report\n\n", "Station: A; open, 2024\nHeight;12\n"]),
    footer=st.sampled_from(["", "\n\n", "End\n"]),
    end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_combined_format_variations_yield_same_table(
    tmp_path_factory, separator, cell, comma, title, footer, end, encoding
):
    body = format_csv(separator, cell=cell)
    if comma and (separator != "," or '"' in cell):
        body = body.replace(".", ",")
    path = tmp_path_factory.mktemp("saved") / "a.csv"
    path.write_bytes((title + body + footer).replace("\n", end).encode(encoding))
    assert_expected_table(read_dataset(path, ReaderOptions()).tables["a"])


def test_zip_and_parquet(read_table, write_file, tmp_path):
    assert_expected_table(
        read_table(
            write_file(build_zip({"in/a.csv": CLEAN_CSV, "in/README.txt": "Hello"}), "a.zip")
        )[0]
    )
    pl.read_csv(CLEAN_CSV.encode(), try_parse_dates=True).write_parquet(tmp_path / "a.parquet")
    assert_expected_table(read_table(tmp_path / "a.parquet")[0])


def test_a_clean_file_is_not_decoded_in_python(read_table, monkeypatch):
    monkeypatch.delattr("charset_normalizer.from_bytes")
    assert_expected_table(read_table(CLEAN_CSV)[0])


def test_valid_utf8_is_not_detected_as_windows_1252(read_table):
    table, _ = read_table("date;O₃ (µg/m³)\r2024-01-20;1,5\r2024-01-21;2\r")
    assert list(table.column_types) == ["O₃ (µg/m³)"]


def test_options_override_format_detection(read_table):
    table, _ = read_table(
        "日期:气温\n2024-01-20:1\n".encode("gb18030"), encoding="gb18030", separator=":"
    )
    assert table.frame["气温"].to_list() == [1]
    table, _ = read_table("a,b\n1,2\n3,4\n", timed=False, header=2)
    assert table.frame.select(*table.column_types).to_dicts() == [{"1": 3, "2": 4}]
    content = build_workbook({"North": [["x"], [1]], "South": [["x"], [2]]})
    assert read_table(content, timed=False, sheet="south")[0].frame["x"].to_list() == [2]


def test_duplicate_and_missing_column_names(read_table):
    table, _ = read_table("date,NO,Status,NO2,Status\n2024-01-20,1,V,2,P\n2024-01-21,4,V,2,P\n")
    assert list(table.column_types) == ["NO", "Status", "NO2", "Status_2"]
    table, notes = read_table(BODY)
    assert table.frame["column_2"].to_list() == TEMP
    assert "No row of names" in notes


def test_dropped_rows_are_reported(read_table):
    _, notes = read_table(FILE_VARIANTS["footer"])
    assert "Left out 3 rows below the table: 'Total'" in notes
    table, notes = read_table(CLEAN_CSV.replace("2024-01-20 05:00", "sometime"))
    assert table.frame.height == 29
    assert "'sometime' in data row 6" in notes


def test_first_row_without_values_is_kept(read_table):
    table, _ = read_table("kind,x,y\ncod,,\ncod,1,2\neel,2,3\ncod,,\n", timed=False)
    assert table.frame[ROW_COLUMN].to_list() == [0, 1, 2, 3]


def test_unpaired_quote_is_literal(read_table):
    table, _ = read_table('date,x,note\n2024-01-20,1,5" of snow\n2024-01-21,2,dry\n')
    assert table.frame["note"].to_list() == ['5" of snow', "dry"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        (HEADER, "no rows of data"),
        ("<!DOCTYPE html>\n<p>Not found</p>", "web page"),
        (b"CDF\x01\x00\x00", "not a table"),
        (gzip.compress(CLEAN_CSV.encode())[:-20], "cannot be read"),
        (CLEAN_CSV.replace("-2.25", "-2,25"), "Data row 3 has more cells than the 3 columns"),
        (CLEAN_CSV.replace(",-2.25", ',"-2.25'), "quote is never closed"),
        (
            CLEAN_CSV + format_csv(names=["time", "wind", "gust"]),
            "Another table, with other columns",
        ),
        ("a,b\n1,2\n3,5\n", "No time was found"),
    ],
)
def test_unreadable_file_error_includes_filename(read_table, content, message):
    with pytest.raises(SkerryError, match=rf"station\.csv: .*{message}"):
        read_table(content)


def test_oversized_archives_are_rejected(read_table, write_file):
    zeros = b"0" * 70_000_000
    for path in (
        write_file(build_zip({"a.csv": zeros}), "a.zip"),
        write_file(gzip.compress(zeros), "a.csv.gz"),
    ):
        with pytest.raises(SkerryError, match="times its size"):
            read_table(path)
    with pytest.raises(SkerryError, match="max-unpacked-gb"):
        read_table(gzip.compress(CLEAN_CSV.encode()), max_unpacked_gb=1e-7)
