"""Four questions about regions that train one weather model, answered by one comparison."""

import argparse
from pathlib import Path

import polars as pl

import skerry

METHODS = ["fedavg", "fedprox", "scaffold"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="a job.toml, such as one beside this file")
    parser.add_argument("data", nargs="*", help="by default the job's own")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cluster", help="local, or a Dask scheduler; it cannot train pooled")
    parser.add_argument("--out", type=Path, default=Path("runs/grid-study"))
    args = parser.parse_args(arguments)

    comparison = skerry.compare(
        args.data or None,
        skerry.Job.read(args.job),
        vary={"method": METHODS},
        seeds=args.seeds,
        cluster=args.cluster,
        out=args.out,
    )
    print(format_results(comparison.trials, comparison.best.method))
    print(f"\nThe report and every score are in {args.out}.")


def format_results(trials, best_method):
    """Return a Markdown table for each question and target. `best_method` won on validation."""
    trials = trials.filter(pl.col("value").is_not_nan())
    metrics = trials["metric"].unique(maintain_order=True).to_list()
    overall = ["rmse", *(m for m in metrics if m.startswith("rmse_lead_")), "acc"]
    regions = [m for m in metrics if m.startswith("rmse_in_")]
    swapped = ["rmse", "rmse_swapped", "acc", "acc_swapped"]
    methods = {method: (method, "federated") for method in METHODS}

    def select_settings(*settings):
        return {setting: (best_method, setting) for setting in settings}

    blocks = []
    for (target,), target_trials in trials.group_by("target", maintain_order=True):
        valid, test = target_trials.filter(part="valid"), target_trials.filter(part="test")
        sections = {
            "Which method, on validation": format_table(valid, methods, ["rmse"]),
            "Which method": format_table(test, methods, overall),
            f"Federated ({best_method}) against pooled": format_table(
                test, select_settings("federated", "pooled", "naive"), overall
            ),
            "With inputs from another season": (
                format_table(test, methods | select_settings("pooled", "alone", "naive"), swapped)
                if "rmse_swapped" in metrics
                else "The data is too short to have another season."
            ),
            "What each region gains": format_table(
                test,
                select_settings("naive", "alone", "federated-own", "federated", "pooled"),
                regions,
            ),
        }
        blocks += [f"## {target}: {title}\n\n{text}" for title, text in sections.items()]
    return "\n\n".join(blocks)


def format_table(scores, rows, metrics):
    """Return a Markdown table of the means and standard deviations over seeds."""
    lines = [["", *metrics], ["---"] * (1 + len(metrics))]
    for name, (method, setting) in rows.items():
        if len(row_scores := scores.filter(method=method, setting=setting)):
            lines.append(
                [name, *(format_cell(row_scores.filter(metric=m)["value"]) for m in metrics)]
            )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_cell(values):
    if not len(values):
        return ""
    mean, std = values.mean(), values.std() or 0
    return f"{mean:.4g}" + f" ± {std:.2g}" * (std > 1e-9 * abs(mean))


if __name__ == "__main__":
    main()
