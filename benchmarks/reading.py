"""Benchmark reading a clean, synthetic CSV file against plain Polars.

python benchmarks/reading.py [--gb 1] [--repeats 3] [--order site|time]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

BYTES_PER_ROW, SITE_COUNT, VARIABLE_COUNT = 98, 100, 12

UNITS = ("s", "CPU s", "GB")
READERS = {
    "polars": "import polars as pl; read_rows = lambda path: pl.read_csv(path).height",
    "skerry": (
        "from skerry.data import read_dataset; "
        "from skerry.config.reader_options import ReaderOptions; "
        "read_rows = lambda path: sum(table.frame.height "
        "for table in read_dataset(path, ReaderOptions()).tables.values())"
    ),
}
# VmHWM, as the peak that getrusage reports is inherited from the parent.
MEASUREMENT_SCRIPT = """
import json, re, sys, time
start, cpu = time.perf_counter(), time.process_time()
rows = read_rows(sys.argv[1])
seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([rows, seconds, cpu, peak * 1024 / 1e9]))
"""


def write_synthetic_csv(path, row_count, order):
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, row_count, 500_000):
            row = np.arange(start, min(row_count, start + 500_000))
            site, hour = (
                divmod(row, -(-row_count // SITE_COUNT))
                if order == "site"
                else divmod(row, SITE_COUNT)[::-1]
            )
            frame = pl.DataFrame(
                {
                    "station": "S" + pl.Series(site).cast(pl.String).str.zfill(3),
                    "time": (np.datetime64("2010-01-01T00", "h") + hour).astype("datetime64[us]"),
                    **{
                        f"v{i}": rng.normal(50, 12, len(row)).round(2)
                        for i in range(VARIABLE_COUNT)
                    },
                }
            )
            frame.write_csv(file, include_header=not start, datetime_format="%Y-%m-%d %H:%M:%S")


def measure_reader(reader, path, row_count):
    command = [sys.executable, "-c", READERS[reader] + MEASUREMENT_SCRIPT, path]
    read_row_count, *measurements = json.loads(subprocess.check_output(command))
    assert read_row_count == row_count
    return measurements


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--order", choices=["site", "time"], default="site")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "stations.csv")
        for gigabytes in (args.gb / 10, args.gb):
            row_count = int(gigabytes * 1e9 / BYTES_PER_ROW)
            write_synthetic_csv(path, row_count, args.order)
            print(
                f"{path.stat().st_size / 1e9:.2f} GB, {row_count:,} rows, in order of {args.order}"
            )
            runs = [
                {name: measure_reader(name, path, row_count) for name in READERS}
                for _ in range(args.repeats)
            ]
            medians = {name: np.median([run[name] for run in runs], axis=0) for name in READERS}
            for reader, measurements in medians.items():
                cells = zip(measurements, UNITS, measurements / medians["polars"], strict=True)
                print(
                    f"  {reader:8}",
                    *(f"{value:6.2f} {unit} ({ratio:.2f}x)" for value, unit, ratio in cells),
                )


if __name__ == "__main__":
    main()
