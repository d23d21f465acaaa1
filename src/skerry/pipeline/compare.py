"""Variants of a job, trained on the same data and ranked on validation."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from skerry.config import Job
from skerry.config.nwp import NwpSettings
from skerry.config.reader_options import ReaderOptions
from skerry.config.values import SettingValues
from skerry.errors import SkerryError, format_list
from skerry.federation import CheckpointStore, ProgressCallback, ProgressEvent
from skerry.models.custom import packaging
from skerry.pipeline import job_resolution, run_directory
from skerry.pipeline.backend_selection import BackendFactory, open_backend_factory
from skerry.pipeline.csv_export import escape_formulas
from skerry.pipeline.destinations import validate_output_directory
from skerry.pipeline.progress import show_progress
from skerry.pipeline.run import SUMMARY_FILE
from skerry.pipeline.simulation import build_job_and_source, open_workspace
from skerry.pipeline.simulation_backends import SimulationBackend, compute_preprocessing_key
from skerry.pipeline.trials import Trial
from skerry.pipeline.variants import (
    ParameterGrid,
    expand_parameter_grids,
    format_setting_value,
    substitute_defaults,
)
from skerry.report.ranking import Ranking, Variant
from skerry.storage import staging
from skerry.tasks import get_task_capabilities

_OUTPUT_FILE_NAMES = ("comparison.csv", "trials.csv", "curves.csv", "job.toml", "report.html")
_GRID_READER_SETTINGS = ("inputs", "regions", "region_mask", "public_fields")
_MAX_REPORTED_ERRORS = 5


@dataclass(frozen=True, repr=False)
class Comparison:
    ranking: Ranking

    @property
    def table(self) -> pl.DataFrame:
        """A row for each variant and target, the best first, with means over the seeds."""
        return self.ranking.table

    @property
    def trials(self) -> pl.DataFrame:
        """Every score of every variant and seed."""
        return self.ranking.trials

    @property
    def curves(self) -> pl.DataFrame:
        """The validation error after each round, with the cumulative bytes and seconds."""
        return self.ranking.curves

    @property
    def best(self) -> Job:
        """The job with the lowest validation error, to pass to `skerry.run`."""
        return self.ranking.groups[0][0].job.replace(out=None)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the report, the three tables and the best job to `folder`.

        Existing files are replaced only with `overwrite`.
        """
        from skerry.report.comparison import render_comparison

        directory = Path(folder)
        _validate_comparison_directory(directory, overwrite, self.best.data)
        tables = (self.table, self.trials, self.curves)
        texts = [escape_formulas(table).write_csv() for table in tables]
        texts += [self.best.to_toml(), render_comparison(self.ranking)]
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with staging.stage_directory(directory / "comparison") as staging_directory:
                for name, text in zip(_OUTPUT_FILE_NAMES, texts, strict=True):
                    (staging_directory / name).write_bytes(text.encode())
                staging.replace_entries(staging_directory, directory, _OUTPUT_FILE_NAMES)
        except OSError as error:
            raise SkerryError(f"Cannot write the comparison to {directory}: {error}.") from None
        return directory

    def __repr__(self) -> str:
        ranking = self.ranking
        return f"<Comparison of {len(ranking.variants)}: the best is {ranking.groups[0][0].name}>"


def compare(
    source: Any = None,
    job: Job | None = None,
    *,
    vary: ParameterGrid | Sequence[ParameterGrid],
    seeds: int = 1,
    baselines: bool = True,
    overwrite: bool = False,
    **settings: Any,
) -> Comparison:
    """Train every combination of the values in `vary`, and rank them on validation.

    `vary` is a dict such as {"method": ["fedavg", "scaffold"]}, or a list of such dicts. With
    `baselines`, the best variant is also trained alone and pooled. The other arguments are those
    of `run`.
    """
    return execute_comparison(source, job, settings, vary, seeds, baselines, overwrite)[0]


def execute_comparison(
    source: Any,
    base_job: Job | None,
    common_settings: SettingValues,
    vary: ParameterGrid | Sequence[ParameterGrid],
    seed_count: int,
    with_baselines: bool,
    overwrite: bool,
    always_save: bool = False,
) -> tuple[Comparison, Path | None]:
    """Read, compare and save. Return the comparison, and its directory if it was saved."""
    varied_settings = expand_parameter_grids(vary, seed_count)

    # `common_settings` alone need not be a valid job, as when epsilon is varied.
    def build_variant_job(name: str) -> tuple[Job, Any]:
        settings = {**common_settings, **substitute_defaults(varied_settings[name])}
        return build_job_and_source(source, base_job, settings)

    jobs = _map_variants(
        lambda name: _prepare_variant_job(build_variant_job(name)[0]), varied_settings
    )
    first_job, data_source = build_variant_job(next(iter(jobs)))
    if first_job.out:
        _validate_comparison_directory(first_job.out, overwrite, first_job.data)
    with open_backend_factory(first_job) as create_backend:
        get_backend = _create_backend_cache(create_backend, data_source)

        def resolve_variant(name: str) -> _ResolvedVariant:
            backend = get_backend(jobs[name])
            return _ResolvedVariant(varied_settings[name], backend.resolve_job(jobs[name]), backend)

        variants = _map_variants(resolve_variant, jobs)

        def compute_comparison_id() -> str:
            run_ids = (
                run_directory.compute_run_id(variant.job, variant.backend.dataset)
                for variant in variants.values()
            )
            return hashlib.sha256(repr([seed_count, *run_ids]).encode()).hexdigest()[:16]

        job = next(iter(variants.values())).job
        workspace = open_workspace(job, compute_comparison_id, overwrite, always_save)
        with workspace as (checkpoints, directory):
            with show_progress() as callback:
                ranking = _rank_variants(
                    variants, seed_count, with_baselines, checkpoints, callback
                )
            comparison = Comparison(ranking)
            return comparison, directory and comparison.save(directory, overwrite=overwrite)


@dataclass(frozen=True)
class _ResolvedVariant:
    varied_settings: SettingValues
    job: Job
    backend: SimulationBackend


def _rank_variants(
    variants: Mapping[str, _ResolvedVariant],
    seed_count: int,
    with_baselines: bool,
    checkpoints: CheckpointStore,
    callback: ProgressCallback,
) -> Ranking:
    trials = {
        name: [
            Trial(variant.job.replace(seed=variant.job.seed + offset), variant.backend, checkpoints)
            for offset in range(seed_count)
        ]
        for name, variant in variants.items()
    }
    # Variants with the same preprocessing are adjacent, so their examples are built only once.
    order = sorted(variants, key=lambda name: compute_preprocessing_key(variants[name].job))

    def validate_variant(name: str) -> None:
        callback(
            ProgressEvent("checking", completed_rounds=order.index(name), max_rounds=len(order))
        )
        trials[name][0].validate_job()

    def create_phase_callback(phase: str) -> ProgressCallback:
        return lambda event: callback(replace(event, phase=phase, owner=None))

    _map_variants(validate_variant, order)
    results = {
        name: [
            trial.train_and_score(create_phase_callback(f"{name} ({number} of {len(order)})"))
            for trial in trials[name]
        ]
        for number, name in enumerate(order, 1)
    }
    scored = {
        name: Variant(
            name,
            {key: format_setting_value(value) for key, value in variant.varied_settings.items()},
            variant.job,
            results[name],
        )
        for name, variant in variants.items()
    }
    groups = Ranking(tuple(scored.values())).groups
    if not groups:
        errors = {name: variant.failure_message for name, variant in scored.items()}
        raise SkerryError(_format_variant_errors(errors, "failed"))
    for best, *_ in groups if with_baselines else ():
        baseline_callback = create_phase_callback("alone and pooled")
        baselines = [trial.score_baselines(baseline_callback) for trial in trials[best.name]]
        scored[best.name] = replace(best, baselines=baselines)
    notes = (note for variant in variants.values() for note in variant.backend.dataset.notes)
    return Ranking(tuple(scored.values()), tuple(dict.fromkeys(notes)))


def _prepare_variant_job(job: Job) -> Job:
    if job.beside or job.contribution or job.predictions:
        raise SkerryError(
            "A comparison has no use for beside, contribution or predictions. Leave them out, and "
            "give them to skerry run with the best variant."
        )
    job_resolution.validate_job(job := packaging.package_job(job))
    return job


def _create_backend_cache(
    create_backend: BackendFactory, source: Any
) -> Callable[[Job], SimulationBackend]:
    """Return a function from job to back end, which reads `source` once per reader settings."""
    by_reader_key: dict[tuple[str, bool], SimulationBackend] = {}
    regrouped: dict[tuple[tuple[str, bool], int | None], SimulationBackend] = {}

    def get_backend(job: Job) -> SimulationBackend:
        capabilities = get_task_capabilities(job)
        grid_settings = _GRID_READER_SETTINGS if capabilities.is_gridded else ()
        reader_settings = {"target", "event", *grid_settings, *ReaderOptions.model_fields}
        reader_settings |= NwpSettings.model_fields.keys() - {"nwp_delay"}
        key = job.model_dump_json(include=reader_settings), capabilities.is_timed
        if key not in by_reader_key:
            by_reader_key[key] = create_backend(job, source)
        if (key, job.owners) not in regrouped:
            regrouped[key, job.owners] = by_reader_key[key].regroup_sites(job.owners)
        return regrouped[key, job.owners]

    return get_backend


def _map_variants[T](function: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    """Return `function(name)` by name, or raise one SkerryError that lists every failure."""
    results, errors = {}, {}
    for name in names:
        try:
            results[name] = function(name)
        except SkerryError as error:
            errors[name] = str(error)
    if errors and not results and len(set(errors.values())) == 1:
        raise SkerryError(next(iter(errors.values())))
    if errors:
        raise SkerryError(_format_variant_errors(errors, "cannot run, so nothing was trained"))
    return results


def _format_variant_errors(errors: Mapping[str, str], summary: str) -> str:
    """Format `errors`, which are by variant name, with a line for each distinct message."""
    names_by_error: dict[str, list[str]] = {}
    for name, error in errors.items():
        names_by_error.setdefault(error, []).append(name)
    lines = [f"  {format_list(names, 3)}: {error}" for error, names in names_by_error.items()]
    subject = f"{len(errors)} variant{'s' * (len(errors) > 1)}"
    return "\n".join([f"{subject} {summary}.", *lines[:_MAX_REPORTED_ERRORS]])


def _validate_comparison_directory(
    directory: Path, overwrite: bool, inputs: Sequence[Path]
) -> None:
    existing = validate_output_directory(directory, _OUTPUT_FILE_NAMES, inputs)
    if (directory / SUMMARY_FILE).exists():
        raise SkerryError(f"{directory} holds a run, not a comparison. Choose another --out.")
    if existing and not overwrite:
        raise SkerryError(
            f"{directory} already holds {format_list(existing)}. Choose another --out, or add "
            "--overwrite."
        )
