"""Time and size of report.html. The data is synthetic, and large runs repeat one owner's result."""

import time
from copy import replace

import numpy as np
import polars as pl

import skerry

CASES = [(31, 1, 24), (1000, 1, 24), (31, 17, 24), (31, 1, 720), (1000, 17, 24)]


def build_findings(owner_count, target_count, lead_count):
    rng, hours = np.random.default_rng(0), np.arange(6000)
    names = [f"t{i}" for i in range(target_count)]
    values = {name: np.sin(hours / 3.82) + rng.normal(size=len(hours)) for name in names}
    frame = pl.DataFrame({"time": hours.astype("M8[h]").astype("M8[ms]"), **values})
    job = {"target": names, "horizon": lead_count, "lookback": 4, "stride": 7, "model": "linear"}
    findings = skerry.run({"a": frame, "b": frame}, **job, refit=False).findings
    results = {f"owner {i}": findings.owner_results["a"] for i in range(owner_count)}
    run_result = replace(findings.run_result, owners=tuple(results))
    return replace(findings, run_result=run_result, owner_results=results)


def main():
    runs = {case: build_findings(*case) for case in CASES}
    start_time = time.perf_counter()
    from skerry.report.page import render_report

    print(f"Loading the libraries: {time.perf_counter() - start_time:.1f} s")
    for (owner_count, target_count, lead_count), findings in runs.items():
        seconds = []
        for _ in range(3):
            start_time = time.perf_counter()
            page = render_report(findings)
            seconds.append(time.perf_counter() - start_time)
        megabytes = len(page.encode()) / 1e6
        print(
            f"{owner_count:5} owners, {target_count:2} targets, {lead_count:3} leads: "
            f"{np.median(seconds):.1f} s, {megabytes:.1f} MB"
        )


if __name__ == "__main__":
    main()
