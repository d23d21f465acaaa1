"""Compare real exports with statistics that were computed independently of Skerry."""

import pytest

from skerry.config.reader_options import ReaderOptions
from skerry.data import read_dataset
from skerry.data.summary import summarize_source

EXPORTS = {
    "dwd_*": (217, "2020-02-27T00:00", "2020-09-30T00:00", {"FX": (9.2359, 217), "TMK": (None, 0)}),
    "knmi_*": (
        300,
        "2000-01-01T01:00",
        "2000-01-13T12:00",
        {"T": (43.8567, 300), "P": (10231.44, 300)},
    ),
    "inmet_*": (
        300,
        "2021-01-01T00:00",
        "2021-01-13T11:00",
        {
            "TEMPERATURA DO AR - BULBO SECO, HORARIA (°C)": (29.0447, 300),
            "RADIACAO GLOBAL (Kj/m²)": (1340.1588, 165),
        },
    ),
    "epa_*": (
        300,
        "2023-01-01T00:00",
        "2023-10-06T00:00",
        {"Daily Mean PM2.5 Concentration": (8.938, 300), "Daily AQI Value": (41.5633, 300)},
    ),
    "openaq_*": (
        300,
        "2020-11-02T10:45",
        "2020-11-05T14:00",
        {"pm25": (20.5212, 60), "no2": (10.3133, 60)},
    ),
    "defra_aurn_dundee*": (
        300,
        "2024-01-01T01:00",
        "2024-01-13T12:00",
        {"Nitrogen dioxide": (17.0207, 299)},
    ),
    "defra_aurn_multi*": (
        300,
        "2020-01-01T01:00",
        "2020-01-13T12:00",
        {
            "Nitrogen dioxide": (24.8083, 300),
            "PM10 particulate matter (Hourly measured)": (10.1683, 300),
        },
    ),
    "seklima_*": (
        192,
        "2021-06-10T01:00",
        "2021-06-14T00:00",
        {"Lufttemperatur": (12.1703, 192), "Lufttrykk i havnivå": (1014.6807, 192)},
    ),
    "eccc_*": (
        300,
        "2003-01-01T00:00",
        "2003-10-27T00:00",
        {"Mean Temp (°C)": (9.8623, 300), "Total Precip (mm)": (5.0397, 300)},
    ),
    "nrel_*": (
        300,
        "1988-01-01T01:00",
        "1988-01-13T12:00",
        {"Dry-bulb (C)": (-2.3307, 300), "Pressure (mbar)": (994.3767, 300)},
    ),
    "cpcb_*": (
        300,
        "2020-04-01T00:00",
        "2020-04-13T11:00",
        {"PM2.5": (10.2395, 300), "SO2": (6.7082, 298), "PM10": (None, 0), "NH3": (None, 0)},
    ),
    "../salmon-bc-lice/lice*": (
        6064,
        "2011",
        "2019",
        {"Average L. salmonis motiles per fish": (1.7767, 4819)},
    ),
    "../salmon-scotland-weekly/pub*": (
        5134,
        "2018-07-23",
        "2020-03-30",
        {"lep_fe": (0.4588, 2781)},
    ),
    "../salmon-norway-biomass/*": (7268, "2005-01", "2023-02", {}),
    "../india-city-day/*": (29531, "2015-01-01", "2020-07-01", {"AQI": (166.4636, 24850)}),
}


@pytest.mark.parametrize("pattern", EXPORTS)
def test_real_export_is_read_with_default_options(real_data, pattern):
    row_count, start, end, columns = EXPORTS[pattern]
    summary = summarize_source(next((real_data / "raw-exports").glob(pattern)), ReaderOptions())
    assert (summary["rows"], summary["start"][: len(start)], summary["end"][: len(end)]) == (
        row_count,
        start,
        end,
    )
    for name, (mean, count) in columns.items():
        assert summary["columns"][name]["count"] == count
        assert summary["columns"][name]["mean"] == pytest.approx(mean, abs=1e-4)


def test_real_pm25_of_999_is_not_masked(real_data):
    tables = read_dataset(real_data / "beijing-air", ReaderOptions(), targets=["PM2.5"]).tables
    assert len(tables) == 12
    assert sum(table.frame["PM2.5"].null_count() for table in tables.values()) == 8739
    assert tables["Dongsi"].column_types["wd"] == "direction"
