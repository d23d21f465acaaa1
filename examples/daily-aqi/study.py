"""Tomorrow's AQI from pollutant sensors: a network under FedAvg, beside pooling and the default."""

import argparse
from copy import deepcopy
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

import skerry
from skerry.pipeline.job_resolution import read_job_dataset
from skerry.pipeline.simulation_backends import InProcessBackend

# Plain FedAvg: a round is one pass over an owner's rows, and nothing is personalised.
NETWORK = {"model": "mlp", "method": "fedavg", "local_epochs": 1, "finetune": 0, "lr": 0.001}
PLOTTED_DAY_COUNT = 120
COLORS = {"observed": "#17242e", "federated": "#0b6fa4", "pooled": "#8a63b8", "default": "#2a9d78"}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file for each station, hourly or daily")
    parser.add_argument("--standard", default="china", help="us, india, china or china-2012")
    parser.add_argument("--lookbacks", nargs="+", default=["7d", "30d", "180d"])
    parser.add_argument("--owners", nargs="+", type=int, default=[2, 10])
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 32])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/daily-aqi"))
    args = parser.parse_args(arguments)

    job = skerry.Job.of(target="AQI", standard=args.standard, horizon="1d", refit=False)
    job = job.replace(data=args.data.absolute())
    network = NETWORK | {"rounds": args.rounds, "patience": 5}
    grid = {"lookback": args.lookbacks, "batch_size": args.batches}
    # One owner with every site is pooled training.
    comparison = skerry.compare(
        job=job.replace(**network),
        vary=[{"owners": [*args.owners, 1], **grid}, {"model": "default"}],
        seeds=args.seeds,
        baselines=False,
        out=args.out,
    )
    print(format_table(comparison))

    row = comparison.table.filter(pl.col("owners") != "1").row(0, named=True)
    best = job.replace(**network, **{name: row[name] for name in ("owners", *grid)})
    run = skerry.run(job=best, predictions=True, out=args.out / "network")
    default = skerry.run(job=job, predictions=True, out=args.out / "default")
    plot_forecasts(run, default).savefig(args.out / "forecasts.png")
    plot_weight_distributions(compute_local_weights(run)).savefig(args.out / "weights.png")
    print(f"\nThe report, the plots and the runs of {row['variant']} are in {args.out}.")


def format_table(comparison):
    """Return `comparison` as a Markdown table, sorted by validation RMSE."""
    lines = ["| Training | Look-back | Batch | Validation RMSE | Test RMSE | Test MSE | Test MAE |"]
    lines += ["| --- | --- | --- | --- | --- | --- | --- |"]
    for row in comparison.table.rows(named=True):
        training = {None: "default model", "1": "network, pooled"}.get(row["owners"])
        cells = [training or f"network, {row['owners']} owners", row["lookback"], row["batch_size"]]
        if row["setting"] == "naive":
            cells = ["naive", None, None]
        scores = (row[name] for name in ("valid_rmse", "test_rmse", "test_mse", "test_mae"))
        cells += ["failed" if score is None else f"{score:.1f}" for score in scores]
        lines.append(f"| {' | '.join(cell or '' for cell in cells)} |")
    return "\n".join(lines)


def plot_forecasts(run, default):
    """Plot the last test days at the first site, and a scatter plot of all test days."""
    default_predictions = default.predictions.select("site", "time", default="federated")
    days = run.predictions.join(default_predictions, on=["site", "time"]).sort("site", "time")
    site = days.filter(site=days["site"][0]).tail(PLOTTED_DAY_COUNT)
    figure = Figure((12, 4), layout="constrained")
    series_axes, scatter_axes = figure.subplots(1, 2, width_ratios=[2.4, 1])
    for name, colour in COLORS.items():
        series_axes.plot(site["time"], site[name], color=colour, label=name, linewidth=1.2)
    series_axes.set(title=f"{site['site'][0]}, a day ahead", ylabel="AQI")
    series_axes.xaxis.set_major_formatter(
        ConciseDateFormatter(series_axes.xaxis.get_major_locator())
    )
    figure.legend(frameon=False, ncols=4, loc="outside lower center")
    scatter_axes.scatter(
        days["observed"], days["federated"], s=4, alpha=0.3, color=COLORS["federated"]
    )
    scatter_axes.axline((0, 0), slope=1, color=COLORS["observed"], linewidth=1)
    scatter_axes.set(title="All sites", xlabel="observed", ylabel="federated forecast")
    return figure


def compute_local_weights(run):
    """Return the shared weights, and each owner's after one more local round, as flat vectors."""
    job, pipeline = run.job, run.predictor.pipeline
    backend = InProcessBackend(read_job_dataset(job, job.data)).regroup_sites(job.owners)
    with run.predictor.estimator.use_fitted_module(pipeline.model) as module:
        shared = deepcopy(module)
    settings = {"rounds": 1, "local_epochs": 1, "batch_size": job.batch_size, "lr": job.lr}
    weights = {"shared": flatten_weights(shared)}
    for owner, dataset in backend.get_owner_datasets(job).items():
        examples = pipeline.build_examples(dataset)["train"]
        is_labelled = ~np.isnan(examples.get_targets()).any(1)
        data = {owner: (examples.get_inputs()[is_labelled], examples.get_targets()[is_labelled])}
        weights[owner] = flatten_weights(
            skerry.train(data, model=shared, optimizer="adam", **settings).model
        )
    return weights


def flatten_weights(module):
    return np.concatenate([tensor.detach().cpu().numpy().ravel() for tensor in module.parameters()])


def plot_weight_distributions(weights):
    updates = {
        name: vector - weights["shared"] for name, vector in weights.items() if name != "shared"
    }
    figure = Figure((12, 4), layout="constrained")
    titles = ["Weights after a local round", "How far they moved from the shared ones"]
    for axes, values, title in zip(figure.subplots(1, 2), [weights, updates], titles, strict=True):
        axes.boxplot(list(values.values()), tick_labels=list(values), whis=(1, 99), sym="")
        axes.set(title=title, ylabel="quartiles, and 1st to 99th percentile")
        axes.tick_params(axis="x", labelrotation=45)
    return figure


if __name__ == "__main__":
    main()
