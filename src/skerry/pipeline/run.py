"""A finished run, and its directory."""

import io
import json
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import polars as pl

from skerry.config import Job
from skerry.config.distribution import Numbers
from skerry.data.time_cutoff import AsOf
from skerry.errors import SkerryError, format_list
from skerry.inference.model_files import MANIFEST_FILE, translate_read_errors, verify_optional_file
from skerry.inference.predictor import Predictor
from skerry.pipeline.csv_export import escape_formulas, write_csv
from skerry.pipeline.destinations import validate_output_directory
from skerry.pipeline.experiment import ExperimentResult
from skerry.pipeline.job_file import render_job_toml
from skerry.pipeline.owner_evaluation import OwnerOutput
from skerry.report.findings import Findings
from skerry.report.results import RunSummary
from skerry.storage import staging
from skerry.storage.checksums import compute_checksum, compute_json_checksum, verify_checksum
from skerry.storage.migrations.runs import migrate_findings, remove_abandoned_staging_directory
from skerry.storage.serialization import pack_state_with_checksum, unpack_state
from skerry.training.accounting import compute_privacy_spent

FORMAT_VERSION = 2
SUMMARY_FILE, FINDINGS_FILE = "summary.json", "findings.safetensors"
_PREDICTIONS_FILE = "predictions.parquet"
# The summary is written last, so a directory that has one is complete.
_OUTPUT_FILE_NAMES = (
    "model",
    "job.toml",
    "scores.csv",
    "backtest.csv",
    _PREDICTIONS_FILE,
    FINDINGS_FILE,
    "report.html",
    SUMMARY_FILE,
)
_RECORDED_PACKAGES = ("skerry", "numpy", "polars", "numba", "xgboost", "xgboost-cpu", "torch")


@dataclass(frozen=True, repr=False)
class Run:
    findings: Findings
    predictor: Predictor
    predictions: pl.DataFrame | None = None
    """Every scored prediction, if the job asked for them."""

    @classmethod
    def from_results(
        cls,
        job: Job,
        experiment: ExperimentResult,
        outputs: Mapping[str, OwnerOutput],
        notes: tuple[str, ...] = (),
    ) -> Self:
        """Assemble a run. `outputs` has all owners in a simulation, and one on a node."""
        run_result = experiment.run_result
        personal_models = {
            owner: output.personal_model
            for owner, output in outputs.items()
            if output.personal_model
        }
        node_owner = next(iter(outputs)) if len(outputs) == 1 < len(run_result.owners) else None
        owners = tuple(run_result.owners)
        sites = {
            name: item.site_attributes for name, item in outputs.items() if item.site_attributes
        }
        predictor = Predictor(job, experiment.pipeline, personal_models, node_owner, owners, sites)
        owner_results = {owner: output.result for owner, output in outputs.items()}
        summary = _build_summary(experiment, predictor)
        findings = Findings(job, run_result, owner_results, summary, notes)
        if not job.predictions or not outputs:
            return cls(findings, predictor)
        frames = [
            pl.read_parquet(io.BytesIO(output.predictions)).insert_column(
                0, pl.lit(owner).alias("owner")
            )
            for owner, output in outputs.items()
        ]
        hidden_settings = set(run_result.settings) - set(findings.settings)
        return cls(findings, predictor, pl.concat(frames).drop(hidden_settings))

    @property
    def job(self) -> Job:
        """The job with every default filled in."""
        return self.findings.job

    @property
    def scores(self) -> pl.DataFrame:
        """The rows of scores.csv."""
        return self.findings.scores

    @property
    def backtest_scores(self) -> pl.DataFrame:
        """The rows of backtest.csv: for a forecast with `folds`, scores by window and season."""
        return self.findings.backtest_scores

    @property
    def verdicts(self) -> pl.DataFrame:
        """For each owner and target, whether joining beat training alone."""
        return self.findings.verdicts

    @property
    def site_scores(self) -> pl.DataFrame:
        """For each site and target of a forecast or imputation, the skill over naive."""
        return self.findings.site_scores

    @property
    def summary(self) -> RunSummary:
        """The content of summary.json."""
        return self.findings.summary

    def predict(
        self,
        source: Any,
        *,
        nwp: Any = None,
        site_metadata: Any = None,
        quantiles: Numbers | None = None,
        exceedance: Numbers | None = None,
        as_of: AsOf = None,
    ) -> Any:
        """Predict for files or frames. Return a Polars frame or, for grids, an xarray dataset.

        To get an owner's personal model, give {name: frame}. `nwp` has the newest runs, and
        `site_metadata` the attributes of sites that the model was not trained on. `quantiles` and
        `exceedance` replace those of the job. With `as_of`, no later observation or run is read.
        """
        return self.predictor.predict(
            source,
            nwp=nwp,
            site_metadata=site_metadata,
            quantiles=quantiles,
            exceedance=exceedance,
            as_of=as_of,
        )

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the run to `folder`. Existing files are replaced only with `overwrite`."""
        directory = Path(folder)
        validate_run_directory(directory, overwrite, self.job.data)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            remove_abandoned_staging_directory(directory, _OUTPUT_FILE_NAMES)
            with staging.stage_directory(directory / "run") as staging_directory:
                self._write_files(staging_directory)
                staging.replace_entries(staging_directory, directory, _OUTPUT_FILE_NAMES)
        except (OSError, pl.exceptions.ComputeError) as error:
            raise SkerryError(f"Cannot write the run to {directory}: {error}.") from None
        return directory

    def __repr__(self) -> str:
        job, owner_count = self.job, len(self.findings.run_result.owners)
        targets = format_list(job.target)
        return f"<Run: {job.task} {targets} with {job.model} across {owner_count} owners>"

    def _write_files(self, directory: Path) -> None:
        from skerry.report.page import render_report

        findings, predictor = self.findings, self.predictor
        predictor.save(directory / "model")
        # An author that gets no weights need not have the model's libraries either.
        has_weights = predictor.shared_pipeline is not None
        job_toml = (
            render_job_toml(self.job, predictor.estimator.shape)
            if has_weights
            else self.job.to_toml()
        )
        (directory / "job.toml").write_text(job_toml, encoding="utf-8")
        escape_formulas(self.scores).write_csv(directory / "scores.csv")
        if findings.window_starts:
            write_csv(self.backtest_scores, directory / "backtest.csv")
        summary = json.dumps({**self.summary, "format": FORMAT_VERSION}, indent=2)
        checksums = {SUMMARY_FILE: compute_json_checksum(json.loads(summary))}
        if self.predictions is not None:
            self.predictions.write_parquet(path := directory / _PREDICTIONS_FILE)
            checksums[_PREDICTIONS_FILE] = compute_checksum(path.read_bytes())
        state = {
            "run_result": findings.run_result,
            "owner_results": findings.owner_results,
            "notes": findings.notes,
            "data": list(map(str, self.job.data)),
            "checksums": checksums,
        }
        (directory / FINDINGS_FILE).write_bytes(pack_state_with_checksum(state))
        (directory / "report.html").write_text(render_report(findings), encoding="utf-8")
        (directory / SUMMARY_FILE).write_text(summary, encoding="utf-8")


def load(folder: str | Path, model: Any = None) -> Run:
    """Load the run that was saved in `folder`.

    Any code in it runs only in the sandbox. Give your own copy as `model` to run that instead.
    """
    directory = Path(folder)
    summary_path, predictions_path = directory / SUMMARY_FILE, directory / _PREDICTIONS_FILE
    if not summary_path.exists():
        raise SkerryError(f"{directory} holds no finished run. Give the folder that a run wrote.")
    try:
        with translate_read_errors(summary_path):
            summary = json.loads(summary_path.read_bytes())
            if summary["format"] > FORMAT_VERSION:
                raise SkerryError(f"{directory} was written by a newer Skerry. Upgrade to open it.")
        predictor = Predictor.load(directory, model)
        with translate_read_errors(directory / FINDINGS_FILE):
            state = unpack_state((directory / FINDINGS_FILE).read_bytes())
            state = migrate_findings(state, predictor.job.model_dump(mode="json"))
        checksums = state["checksums"]
        if SUMMARY_FILE in checksums:
            with translate_read_errors(summary_path):
                verify_checksum(compute_json_checksum(summary), checksums[SUMMARY_FILE])
        if _PREDICTIONS_FILE in checksums:
            verify_optional_file(predictions_path, checksums[_PREDICTIONS_FILE])
        job, notes = predictor.job.replace(data=state["data"]), tuple(state["notes"])
        findings = Findings(job, state["run_result"], state["owner_results"], summary, notes)
        predictions = pl.read_parquet(predictions_path) if predictions_path.exists() else None
    except (OSError, ValueError, KeyError, TypeError, pl.exceptions.PolarsError) as error:
        raise SkerryError(f"The run in {directory} is damaged: {error}.") from None
    return Run(findings, predictor, predictions)


def validate_run_directory(directory: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise SkerryError if saving a run in `directory` would fail or destroy a file."""
    existing = validate_output_directory(directory, _OUTPUT_FILE_NAMES, inputs)
    if (directory / "model").exists() and not (directory / "model" / MANIFEST_FILE).exists():
        raise SkerryError(f"{directory / 'model'} is not a run's model. Choose another --out.")
    is_finished = SUMMARY_FILE in existing
    was_interrupted = not is_finished and any(directory.glob(f"*.partial/{SUMMARY_FILE}"))
    if existing and not overwrite and not was_interrupted:
        content = "a finished run" if is_finished else format_list(existing)
        raise SkerryError(
            f"{directory} already holds {content}. Choose another --out, or add --overwrite."
        )


def _build_summary(experiment: ExperimentResult, predictor: Predictor) -> RunSummary:
    personal_models = (personal.model for personal in predictor.personal_models.values())
    parameter_counts = [model.parameter_count for model in personal_models if model]
    versions = {
        name: distribution.version
        for name in _RECORDED_PACKAGES
        for distribution in metadata.distributions(name=name)
    }
    traffic = experiment.run_result.traffic
    summary = RunSummary(
        format=FORMAT_VERSION,
        seconds=round(experiment.seconds, 3),
        rounds=traffic.round_count,
        bytes_up=sum(sum(by_owner.values()) for by_owner in traffic.bytes_up.values()),
        bytes_down=traffic.bytes_down,
        trained_parameters=int(max([experiment.parameter_count, *parameter_counts])),
        shared_parameters=int(experiment.shared_parameter_count),
        versions={"python": platform.python_version(), **versions},
        seed=predictor.job.seed,
    )
    if predictor.job.privacy:
        summary["privacy"] = compute_privacy_spent(predictor.job)
    return summary
