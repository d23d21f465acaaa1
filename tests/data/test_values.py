import numpy as np
import polars as pl
import pytest

import skerry
from skerry.errors import SkerryError


@pytest.fixture
def parse_column(read_table):
    """Return a function that parses |-separated cells into values, a column type and notes."""

    def parse_cells(name, cells, **settings):
        rows = "".join(f"a;{cell}\n" for cell in cells.split("|"))
        table, notes = read_table(f"kind;{name}\n{rows}", timed=False, **settings)
        (column_name,) = table.column_types.keys() - {"kind"}
        return table.frame[column_name].to_list(), table.column_types[column_name], notes

    return parse_cells


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", "1,5|,4|-2|1.234,5", [1.5, 0.4, -2, 1234.5]),
        ("x", "1,234.5|1,000|12", [1234.5, 1000, 12]),
        ("x", "1 234,5|2\u00a0000|12", [1234.5, 2000, 12]),
        ("x", "1e3|+2|\u22123|4.5-|\uff11\uff12|6.5*", [1000, 2, -3, -4.5, 12, 6.5]),
        ("x", "1.5|NA|n/a|---|#DIV/0!|NaN|inf|2", [1.5, *[None] * 6, 2]),
        ("x", "1.5|-999|-999.0|-9999|2", [1.5, None, None, None, 2]),
        ("x", "1.5|9.96921e36|2", [1.5, None, 2]),
        ("wind", "1.5|99.0|99.0|7", [1.5, None, None, 7]),
        ("rain", "0.2|T|3|0", [0.2, 0, 3, 0]),
        ("x", "2 mm|1 cm|3 mm", [2, 10, 3]),
        ("DAILYSnowfall", "2|T|T|0", [2, 0, 0, 0]),
        ("x", "<0.5|< 1,000.0|>500|≤2|2.5|BDL|<-40", [0.25, 500, 500, 1, 2.5, 0, -40]),
        ("x", "<0.5|<0.5|<0.5|2", [0.25, 0.25, 0.25, 2]),
        ("x", "1.5E|2.5 s|E0.3|4.5 (e)|5.5C|6.5F|7", [1.5, 2.5, 0.3, 4.5, 5.5, 6.5, 7]),
        ("PM2.5", "12|-9.9|30|-1", [12, None, 30, -1]),
        # Real values that look like sentinels.
        ("pressure", "999|999.9|1003.2|998", [999, 999.9, 1003.2, 998]),
        ("PM10", "200|640|999|999", [200, 640, 999, 999]),
        ("temp", "-3|-9.9|2|-9", [-3, -9.9, 2, -9]),
        ("humidity", "80|99|99|45", [80, 99, 99, 45]),
        ("depth", "-950|-999|-1020|-200", [-950, -999, -1020, -200]),
    ],
)
def test_number_formats_are_parsed(parse_column, name, cells, expected):
    assert parse_column(name, cells)[:2] == (pytest.approx(expected), "number")


def test_unparsed_cells_are_reported(parse_column):
    values, _, notes = parse_column("x", "1.5|<0.5|about 2|-999|3.5|4.5")
    assert values == [1.5, 0.25, None, None, 3.5, 4.5]
    assert all(text in notes for text in ("'<0.5'", "'about 2'", "-999"))


def test_missing_values_are_configurable(parse_column):
    assert parse_column("x", "1.5|-999|2", sentinels=False)[0] == [1.5, -999, 2]
    assert parse_column("x", "1.5|-1|off|2", missing=["-1,off"]) == (
        [1.5, None, None, 2],
        "number",
        "",
    )


def test_ambiguous_decimal_mark_is_rejected(parse_column):
    with pytest.raises(SkerryError, match=r"'1,234' could have a decimal mark .* --decimal"):
        parse_column("x", "1,234|2,500|12")
    assert parse_column("x", "1,234|12", decimal="comma")[0] == [1.234, 12]
    assert parse_column("x", "1,234|12", decimal="point")[0] == [1234, 12]
    assert parse_column("x", "1.234|12", decimal="comma")[0] == [1234, 12]
    with pytest.raises(SkerryError, match="negative number or an estimate"):
        parse_column("x", "1.5|(2.5)|3")


@pytest.mark.parametrize(
    "cells",
    [
        "None|Bath|None",
        "1|2|Brood",
        "M|F|M",
        "12A|13B|14C",
        "N|S|E|W",
        "1.2.3|1.2.4",
        "1|2|2B|3",
        "59.9N|33.9S",
        "T|M|T",
    ],
)
def test_categorical_values_are_not_parsed_as_numbers(parse_column, cells):
    assert parse_column("x", cells)[:2] == (cells.split("|"), "text")


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("wd", "N|nne|South-West|calm", [0, 22.5, 225, None]),
        ("Windrichtung", "NO|W|SO", [45, 270, 135]),
        ("dirección", "NO|E|SO", [315, 90, 225]),
        ("风向", "东北|南", [45, 180]),
        ("MWD (degT)", "10|350|200", [10, 350, 200]),
        (
            "x",
            "350|5|355|2|340|8|351|90|140|200|280",
            [350, 5, 355, 2, 340, 8, 351, 90, 140, 200, 280],
        ),
        ("wind_dir_deg", "10|350|990|180", [10, 350, None, 180]),
    ],
)
def test_directions_are_parsed_to_degrees(parse_column, name, cells, expected):
    assert parse_column(name, cells)[:2] == (expected, "direction")


@pytest.mark.parametrize(
    ("name", "cells", "settings", "expected"),
    [
        ("T (K)", "273.15|300", {"units": {"T": "degC"}}, [0, 26.85]),
        ("T [°F]", "32|212", {"units": "T=°C"}, [0, 100]),
        ("T", "49|-13", {"file_units": "T=0.1 degC", "units": "T=K"}, [278.05, 271.85]),
        ("p_Pa", "101325|98000", {"rename": "p_Pa=pres", "units": "pres=hPa"}, [1013.25, 980]),
        ("NO2 (ppb)", "100|0", {"units": "NO2=µg/m³"}, [188.046, 0]),
    ],
)
def test_units_are_converted(parse_column, name, cells, settings, expected):
    assert parse_column(name, cells, **settings)[0] == pytest.approx(expected, abs=1e-3)


def test_incompatible_or_unknown_units_are_rejected(parse_column):
    with pytest.raises(SkerryError, match=r"Cannot convert .* from K to hPa"):
        parse_column("T (K)", "280|281", units="T=hPa")
    with pytest.raises(SkerryError, match="'furlongs' of 'x' is not known"):
        parse_column("x", "1.5|2", file_units="x=furlongs", units="x=m")


def make_skewed_values(count=2000):
    return np.random.default_rng(0).gamma(1.2, 90, count).clip(max=900).round()


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (np.linspace(-5, 44, 2000).round(1), 99.9),
        (np.linspace(-25, 20, 2000).round(1), -9.9),
        (np.append(make_skewed_values(1999), 880), 999),
        (make_skewed_values(), -9.9),
    ],
)
def test_frequent_isolated_codes_are_missing(read_table, tmp_path, values, code):
    is_code = np.random.default_rng(1).random(len(values)) < 0.03
    pl.DataFrame({"x": np.where(is_code, code, values)}).write_parquet(path := tmp_path / "a.pq")
    table, notes = read_table(path, timed=False)
    assert table.frame["x"].is_null().to_list() == (is_code | (values == code)).tolist()
    assert f"Took {code:g} as missing in x" in notes


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("PM10", [*make_skewed_values().clip(max=500), 600, 720, *[999] * 30, 700, 300]),
        ("humidity", np.random.default_rng(0).uniform(40, 140, 2000).round().clip(max=99)),
        ("elevation", np.repeat([5, 12, 20, 31, 47, 99, 260, 410], 50)),
    ],
)
def test_saturated_and_constant_values_are_not_codes(read_table, tmp_path, name, values):
    pl.DataFrame({name: np.array(values, float)}).write_parquet(path := tmp_path / "a.pq")
    assert read_table(path, timed=False)[0].frame[name].null_count() == 0


def test_a_short_window_is_read_as_the_training_data_was():
    rng, hours = np.random.default_rng(0), np.arange(24 * 60)
    times = np.datetime64("2024-01-01", "us") + hours.astype("m8[h]")
    frame = pl.DataFrame(
        {
            "time": times,
            "temp": np.where(hours % 31 == 30, 99.9, rng.uniform(15, 44, len(hours)).round(1)),
            "humidity": rng.uniform(20, 110, len(hours)).round().clip(max=99),
            "rain": (rng.random(len(hours)) < 0.2).cumsum() * 0.2,
        }
    )
    settings = {"every": "2h", "horizon": 1, "lookback": 2, "model": "linear", "refit": False}
    run = skerry.run({"a": frame}, target="temp", **settings)
    window = {
        "time": times[:4],
        "temp": ["20E", "20E", "99.9", "22"],
        "humidity": [30.0, 30, 99, 99],
        "rain": [57.0] * 4,
    }
    with pytest.warns(UserWarning):
        (table,) = run.predictor.read_tables({"a": pl.DataFrame(window)}).values()
    assert table.frame["temp", "humidity", "rain"].rows() == [(20, 30, 0), (22, 99, 0)]
