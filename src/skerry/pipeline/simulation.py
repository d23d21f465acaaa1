"""Running a whole job in simulation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from skerry.config import Job
from skerry.config.nwp import ALL_NAMES, AUXILIARY_PATH_SETTINGS, NAME_SETTINGS_BY_PATH
from skerry.config.values import SettingValues
from skerry.data.auxiliary_inputs import InputSources, is_path_source
from skerry.errors import SkerryError
from skerry.federation import CheckpointStore, InProcessFederation, ProgressCallback
from skerry.models.custom import packaging
from skerry.pipeline import job_resolution, run_directory
from skerry.pipeline.backend_selection import open_backend_factory
from skerry.pipeline.contribution import compute_contributions
from skerry.pipeline.cross_owner_evaluation import evaluate_across_owners
from skerry.pipeline.experiment import ExperimentResult, run_experiment
from skerry.pipeline.fitting import create_pooled_federation, prepare_experiment
from skerry.pipeline.owner_evaluation import OwnerOutput, get_owner_output
from skerry.pipeline.progress import show_progress
from skerry.pipeline.run import Run, validate_run_directory
from skerry.pipeline.simulation_backends import SimulationBackend
from skerry.tasks import get_task_capabilities


def run(
    source: Any = None, job: Job | None = None, *, overwrite: bool = False, **settings: Any
) -> Run:
    """Train across owners, and compare that with each training alone.

    `source` is a file, a directory, a frame, a list of paths, a dict of any of those by owner, or
    a job.toml. The keywords are the job's settings. With `out`, the run is saved there, and the
    same call resumes it after an interruption.
    """
    return execute_simulation(*build_job_and_source(source, job, settings), overwrite=overwrite)[0]


def build_job_and_source(source: Any, job: Job | None, settings: SettingValues) -> tuple[Job, Any]:
    """Combine the arguments of `run` into a job and its source. Paths become the job's `data`."""
    if "model" in settings and "code" not in settings:
        settings = {**settings, **packaging.build_model_settings(settings["model"])}
    # A job holds only paths, so frames travel with the source.
    frames = {
        name: settings[name]
        for name in AUXILIARY_PATH_SETTINGS
        if name in settings and not is_path_source(settings[name])
    }
    job, source = _build_job_and_observations(
        source, job, {**settings, **dict.fromkeys(frames, ())}
    )
    frames = {name: frame for name, frame in frames.items() if frame is not None}
    # A path that is added to a run's job.toml requests its content, though the file lists none.
    for path, setting in NAME_SETTINGS_BY_PATH.items():
        is_given = path in frames or (path in settings and getattr(job, path))
        if is_given and setting not in settings and not getattr(job, setting):
            job = job.replace(**{setting: ALL_NAMES})
    job = job.request_inputs_of_paths().resolve_paths()
    sources = InputSources(source, frames.get("nwp"), frames.get("site_metadata"))
    return job, sources if frames else source


def _build_job_and_observations(
    source: Any, job: Job | None, settings: SettingValues
) -> tuple[Job, Any]:
    paths = list(source) if isinstance(source, list | tuple) else [source] * (source is not None)
    if not all(isinstance(path, str | Path) for path in paths):
        job = (job or Job()).replace(**settings, data=())
        return job_resolution.detect_grid_task(job, source), source
    if paths and Path(paths[0]).suffix.lower() == ".toml":
        job = Job.read(Path(paths.pop(0)))
    job = (job or Job()).replace(**settings, **({"data": paths} if paths else {}))
    if not job.data:
        raise SkerryError("Name the files or folders to read, as in: skerry run stations/ ...")
    return job_resolution.detect_grid_task(job, job.data), job.data


def execute_simulation(
    job: Job, source: Any, *, overwrite: bool = False, always_save: bool = False
) -> tuple[Run, Path | None]:
    """Read, run and save. Return the run, and its directory if it was saved."""
    start_time = perf_counter()
    job_resolution.validate_job(job := packaging.package_job(job))
    if job.out:
        validate_run_directory(job.out, overwrite, job.data)
    with open_backend_factory(job) as create_backend:
        backend = create_backend(job, source).regroup_sites(job.owners)
        job = backend.resolve_job(job)
        compute_id = partial(run_directory.compute_run_id, job, backend.dataset)
        with open_workspace(job, compute_id, overwrite, always_save) as (checkpoints, directory):
            with show_progress() as callback:
                result = simulate_job(job, backend, checkpoints, callback, start_time)
            return result, directory and result.save(directory, overwrite=overwrite)


@contextmanager
def open_workspace(
    job: Job, compute_id: Callable[[], str], overwrite: bool, always_save: bool
) -> Iterator[tuple[CheckpointStore, Path | None]]:
    """Yield checkpoints and the output directory. Without one, checkpoints stay in memory."""
    if not job.out and not always_save:
        yield CheckpointStore(), None
        return
    run_id = compute_id()
    directory = job.out or run_directory.choose_default_directory(job, run_id)
    with run_directory.open_resumable_checkpoints(directory, run_id, overwrite) as checkpoints:
        yield checkpoints, directory


def simulate_job(
    job: Job,
    backend: SimulationBackend,
    checkpoints: CheckpointStore,
    callback: ProgressCallback | None,
    start_time: float,
) -> Run:
    """Run a resolved job. `start_time` is from `perf_counter`."""
    federation, notes = backend.create_federation(job, checkpoints, callback), backend.dataset.notes
    outputs: Mapping[str, OwnerOutput]
    if isinstance(federation, InProcessFederation):
        experiment = _run_in_process_experiment(job, federation)
        outputs = {name: get_owner_output(owner) for name, owner in federation.members.items()}
    else:
        experiment = run_experiment(job, federation)
        outputs = federation.map_owners(get_owner_output)
        notes = (*notes, "On a cluster no process holds all rows, so nothing was trained pooled.")
    experiment = replace(experiment, seconds=perf_counter() - start_time)
    return Run.from_results(job, experiment, outputs, notes)


def _run_in_process_experiment(job: Job, federation: InProcessFederation) -> ExperimentResult:
    """Run the experiment with the comparisons that need all owners' rows in one process."""
    experiment = run_experiment(
        job, federation, create_pooled_federation(job, federation, "/pooled")
    )
    run_result, has_cross_scores = experiment.run_result, not get_task_capabilities(job).is_timed
    if job.contribution or has_cross_scores:
        # It comes from the checkpoints, with the training sums that the result no longer has.
        setup = replace(prepare_experiment(job, federation), pretrained_model=None)
    if job.contribution:
        run_result = replace(
            run_result, contributions=compute_contributions(job, federation, setup)
        )
    if has_cross_scores:
        scores = evaluate_across_owners(job, federation, setup)
        run_result = replace(run_result, cross_owner_scores=scores)
    return replace(experiment, run_result=run_result)
