"""Series networks and LM-Weather beside the linear and default models, on weather stations."""

import argparse
import json
from fnmatch import fnmatch
from pathlib import Path

import polars as pl

import skerry

PLAIN = {
    "default": {"model": "default"},
    "linear": {"model": "linear"},
    "linear, targets only": {"model": "linear", "inputs": ()},
    "dlinear": {"model": "dlinear"},
}
SIZED = ["lightts", "patchtst", "itransformer", "transformer", "informer", "reformer", "pyraformer"]
LM = {"model": "lm-weather"}
LANGUAGE = {
    "gpt4ts": {"model": "gpt4ts"},
    "lm-weather": LM,
    "lm-weather, no shortcut": LM | {"shortcut": False},
    # The head starts at zero, and at this rate it stays there.
    "the shortcut alone": LM | {"lr": 1e-12, "rounds": 1, "local_steps": 1},
}
ABLATIONS = {
    "lm-weather": {},
    "all shared (AVE)": {"private": "none"},
    "all shared, fedkd": {"private": "none", "method": "fedkd"},
    "no decomposition": {"components": "none"},
    "no trend": {"components": "seasonal,residual"},
    "no seasonal": {"components": "trend,residual"},
    "no residual": {"components": "trend,seasonal"},
    "no generators": {"generators": "none"},
    "generators shared": {"private": "*,!*generator*"},
    "biases shared": {"private": "*,!*bias", "frozen": "!*backbone*bias"},
    "base shared": {"private": "*head*"},
    "nothing shared": {"private": "*"},
}
INMET = """precip_mm pressure_hpa pressure_max_hpa pressure_min_hpa radiation_kj_m2 temp_c
    temp_max_c temp_min_c dewpoint_c dewpoint_max_c dewpoint_min_c rh_pct rh_max_pct rh_min_pct
    wind_gust_ms wind_speed_ms"""
SIZES = {
    "small": {
        "targets": ["temp_c"],
        "stations": 4,
        "horizons": [96, 336],
        "few": {0.15: [96]},
        "gaps": [(96, 0.5)],
        "participation": [0.1, 0.5, 1],
        "sized": {},
        "training": {},
        "language": {"rounds": 5, "local_steps": 3, "local_epochs": 1},
    },
    "full": {
        "targets": INMET.split(),
        "stations": 1000,
        "horizons": [96, 192, 336, 720],
        "few": {0.05: [96, 192, 336, 720], 0.15: [96, 192, 336, 720]},
        "gaps": [
            (steps, fraction) for steps in (96, 192, 336, 720) for fraction in (0.25, 0.35, 0.5)
        ],
        "participation": [0.1, 0.3, 0.5, 0.7, 1],
        "sized": {"size": "published"},
        "training": {"rounds": 50, "local_steps": 50, "batch_size": 32, "patience": 5},
    },
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with an hourly file for each station")
    parser.add_argument("--size", default="small", choices=SIZES, help="full needs a GPU")
    parser.add_argument("--targets", nargs="+", help="by default INMET's columns")
    parser.add_argument("--only", default="*", help="the parts to train, such as 'forecast*/plain'")
    parser.add_argument("--out", type=Path, default=Path("runs/series-models"))
    args = parser.parse_args(arguments)

    size = SIZES[args.size] | ({"targets": args.targets} if args.targets else {})
    files = sorted(path.absolute() for path in args.data.glob("*.*") if path.stem != "stations")
    if not files:
        parser.error(f"{args.data} holds no files")
    score_frames = []
    for table, column, family, job, variants in iterate_comparisons(size, files):
        name = f"{table}-{column}".replace(" ", "-").replace(",", "").replace("%", "")
        directory = args.out / args.size / name / family
        try:
            scores = run_comparison(
                job, variants, directory, fnmatch(f"{name}/{family}", args.only)
            )
        except skerry.SkerryError as error:
            print(f"Left out {name}/{family}: {error}")
            continue
        if scores is not None:
            score_frames.append(scores.with_columns(table=pl.lit(table), column=pl.lit(column)))
    if not score_frames:
        raise SystemExit("No part was trained.")
    results = pl.concat(score_frames).unique(["table", "column", "name"], maintain_order=True)
    results.write_csv(args.out / args.size / "results.csv")
    text = "\n\n".join(map(format_markdown, results.partition_by("table")))
    (args.out / args.size / "tables.md").write_text(text + "\n")
    print(text)


def iterate_comparisons(size, files):
    """Yield each comparison's table, column, model family, job and variants."""

    def build_job(stations=size["stations"], **settings):
        data = files[:: max(1, len(files) // stations)][:stations]
        return {"data": data, "target": size["targets"], "standardised": True, **settings}

    def build_forecast_job(horizon, **settings):
        # Origins 25 hours apart cover every time of day.
        return build_job(horizon=horizon, lookback=192, stride=25, **settings)

    def add_training_settings(variants):
        return {name: size["training"] | settings for name, settings in variants.items()}

    def add_language_settings(variants):
        return add_training_settings(
            {name: size.get("language", {}) | settings for name, settings in variants.items()}
        )

    sized = {name: {"model": name, **size["sized"]} for name in SIZED}
    plain = PLAIN | add_training_settings({"dlinear": PLAIN["dlinear"], **sized})
    columns = [("forecast", f"{steps} h", build_forecast_job(steps)) for steps in size["horizons"]]
    columns += [
        (
            "forecast",
            f"{steps} h, {fraction:.0%} of the data",
            build_forecast_job(steps, train_fraction=fraction),
        )
        for fraction, horizons in size["few"].items()
        for steps in horizons
    ]
    for table, column, settings in columns:
        yield table, column, "plain", settings, plain
        yield table, column, "language", settings, add_language_settings(LANGUAGE)
    for steps, fraction in size["gaps"]:
        column = f"{fraction:.0%} of {steps} h"
        settings, windows = build_job(task="impute", hide=fraction), {"lookback": steps}
        for family, variants in (("plain", plain), ("language", add_language_settings(LANGUAGE))):
            # The default imputer is linear, which reads no window.
            variants = {
                name: variant if variant["model"] == "linear" else variant | windows
                for name, variant in variants.items()
                if name != "default"
            }
            yield "impute", column, family, settings, variants
    first = size["horizons"][0]
    ablations = {name: LM | settings for name, settings in ABLATIONS.items()}
    yield (
        "ablations",
        f"{first} h",
        "language",
        build_forecast_job(first),
        add_language_settings(ablations),
    )
    participation_variants = {
        f"{fraction:.0%}": LM | {"participation": fraction} for fraction in size["participation"]
    }
    larger_job = build_forecast_job(first, stations=3 * size["stations"])
    yield (
        "participation",
        f"{first} h",
        "language",
        larger_job,
        add_language_settings(participation_variants),
    )


def run_comparison(job, variants, directory, should_train):
    """Return a row for each variant. Reuse a finished comparison, or resume an unfinished one."""
    request, request_path = json.dumps([job, variants], default=str), directory / "asked.json"
    if not request_path.exists() or request_path.read_text() != request:
        if not should_train:
            return None
        print(f"Training {directory}", flush=True)
        request_path.unlink(missing_ok=True)
        vary = [
            {name: [value] for name, value in settings.items()} for settings in variants.values()
        ]
        skerry.compare(
            job=skerry.Job.of(**job), vary=vary, baselines=False, out=directory, overwrite=True
        )
        request_path.write_text(request)
    names = {format_variant_name(settings): name for name, settings in variants.items()}
    name = (
        pl.when(setting="naive").then(pl.lit("naive")).otherwise(pl.col("variant").replace(names))
    )
    costs = pl.col("trained_parameters", "shared_parameters", "bytes", "seconds")
    return (
        pl.read_csv(directory / "comparison.csv", infer_schema_length=None)
        .group_by(name=name)
        .agg(
            pl.col("valid_rmse").log().mean().exp(),
            pl.col("test_z_mae", "test_z_rmse").mean(),
            costs.first().cast(pl.Float64),
        )
        .sort(pl.col("name").replace_strict(["naive", *variants], range(len(variants) + 1)))
    )


def format_variant_name(settings):
    """Return the name of `settings` in the `variant` column of comparison.csv."""
    return " ".join(
        f"{name}={'none' if value == () else value}" for name, value in settings.items()
    )


def format_markdown(results):
    """Return a table of test errors with the lowest in bold, and the first column's costs."""
    columns = results["column"].unique(maintain_order=True).to_list()
    lines = [[results["table"][0].capitalize(), *columns, "Trained", "Sent", "Traffic, MB"]]
    lines.append(["---"] * len(lines[0]))
    lowest = pl.col("test_z_rmse").min().over("column")
    results = results.with_columns(best=pl.col("test_z_rmse") == lowest)
    for variant_results in results.partition_by("name"):
        cells, first = dict.fromkeys(columns, ""), variant_results.row(0, named=True)
        for row in variant_results.rows(named=True):
            errors = row["test_z_mae"], row["test_z_rmse"]
            text = "failed" if None in errors else " / ".join(f"{100 * e:.1f}" for e in errors)
            cells[row["column"]] = f"**{text}**" if row["best"] else text
        costs = ["", "", ""]
        if first["bytes"] is not None:
            counts = (f"{first[f'{scope}_parameters']:,.0f}" for scope in ("trained", "shared"))
            costs = [*counts, f"{first['bytes'] / 1e6:,.1f}"]
        lines.append([first["name"], *cells.values(), *costs])
    ranked = results.sort("valid_rmse", nulls_last=True)
    best_names = (ranked.filter(column=column)["name"][0] for column in columns)
    lines.append(["*Best on validation*", *best_names, "", "", ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    main()
