import pytest
from report.pages import make_station, make_stations, run_forecast


@pytest.fixture(scope="session")
def simulated_findings():
    """`late` has only test rows, and `early` has none."""
    partial_stations = {
        "late": make_station(3, start=490),
        "early": make_station(4, end=350).drop("wind"),
    }
    return run_forecast(
        make_stations("north", "south", "east") | partial_stations, contribution=True
    )


@pytest.fixture(scope="session")
def special_name_findings():
    """Owner and column names with markup, mathtext, template syntax and wide characters."""
    owners = ["<script>alert(1)</script>", '"><img src=x>', "北京市", "$x$", "W" * 90]
    columns = ["<i>$\\frac{$</i>", "_a", "{{ 7 * 7 }} 温度 %s"]
    return run_forecast(
        make_stations(*owners, columns=columns), target=columns[:2], contribution=True
    )
