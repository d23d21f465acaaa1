"""Calling a job's custom model code and validating its replies, with or without a sandbox."""

import atexit
import hashlib
import io
import json
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from skerry.config import Job
from skerry.config.custom_model import REQUIREMENTS_FILENAME, CustomModelSettings
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.federation.threads import limit_blas_threads
from skerry.guest.exchange import (
    ArrayLayout,
    UnscaledScope,
    count_layout_bytes,
    get_array_layout,
    is_serialized_model,
)
from skerry.guest.worker import ModelWorker
from skerry.sandbox import UserCodeError, images, requirements, runtimes
from skerry.sandbox.process import Sandbox
from skerry.storage.serialization import Arrays, JsonObject, JsonValue

MethodName = Literal["fedavg", "custom", "round-robin", "ensemble"]

TRUSTED_MODELS: dict[str, Any] = {}
"""By code digest, the models that this process's user named, with the object if one was given.

Only these run outside a sandbox. No received or loaded job can add an entry.
"""
_ACTIVE_RUNNER: ContextVar[ModelRunner | None] = ContextVar("model_runner", default=None)
_RUNNER_CACHE: dict[str, ModelRunner] = {}
_MAX_CACHED_RUNNERS = 2


class ModelCapabilities(BaseModel):
    methods: Annotated[list[MethodName], Field(min_length=1)] = [
        "fedavg",
        "round-robin",
        "ensemble",
    ]
    hooks: list[Literal["evaluate", "aggregate", "stop", "configure"]] = []
    once: bool = False
    unscaled: UnscaledScope = "never"
    revision: Annotated[str, Field(pattern=r"^[ -~]{0,64}$")] = ""


def compute_code_digest(job: Job) -> str:
    return hashlib.sha256(json.dumps([job.model, job.code], sort_keys=True).encode()).hexdigest()


def is_sandboxed(job: Job) -> bool:
    return job.sandbox or compute_code_digest(job) not in TRUSTED_MODELS


def prepare_runtime(job: Job) -> runtimes.Runtime:
    """Return the job's runtime, unpacking its image or installing its requirements on first use."""
    if job.image_digest:
        return images.prepare_image_runtime(job.image_digest)
    if job.model.partition(":")[0] not in job.code:
        raise SkerryError(
            f"The model {job.model} was given as a Python object, so the job holds no code for it. "
            "Give it again as model, or put it in a file and name that, as in my_model.py:Net."
        )
    return runtimes.create_python_runtime(
        requirements.install_requirements(job.code.get(REQUIREMENTS_FILENAME, ""))
    )


class ModelRunner:
    """Runs one job's code in a worker, which starts at the first call and lives until `close`."""

    def __init__(self, job: Job) -> None:
        self.job, self._lock, self._example_ids = job, threading.RLock(), count()
        self._runner: Sandbox | ModelWorker | None = None
        self._sent_examples: dict[str, tuple[weakref.ref[Examples], bool, int]] = {}

    @contextmanager
    def set_active(self) -> Iterator[None]:
        """Make `get_model_runner` return this runner in the block, and reject any other code."""
        token = _ACTIVE_RUNNER.set(self)
        try:
            yield
        finally:
            _ACTIVE_RUNNER.reset(token)

    def close(self) -> None:
        """Stop the worker and discard its state. A later call starts a new one."""
        with self._lock:
            runner, self._runner, self._sent_examples = self._runner, None, {}
            if isinstance(runner, Sandbox):
                runner.close()

    @property
    def capabilities(self) -> ModelCapabilities:
        with self._lock:
            if not self._runner:
                self._start_worker()
            return self._capabilities

    def call_model(
        self,
        call_name: str,
        header: JsonObject,
        arrays: Arrays,
        expected_layout: ArrayLayout | None,
        examples: Examples | None = None,
    ) -> tuple[JsonValue, Arrays]:
        """Return the reply's value and arrays. Without `expected_layout`, check only size."""
        with self._lock:
            if not self._runner:
                self._start_worker()
            if examples is not None:
                header = {"rows": self._send_examples(examples, call_name != "predict"), **header}
            return self._send_request({"call": call_name, **header}, arrays, expected_layout)

    def _start_worker(self) -> None:
        job = self.job
        if is_sandboxed(job):
            self._runner = Sandbox(prepare_runtime(job), job)
        else:
            self._runner = ModelWorker(TRUSTED_MODELS[compute_code_digest(job)])
        value, _ = self._send_request(
            {"call": "load", "model": job.model, "code": job.code}, {}, {}
        )
        try:
            self._capabilities = ModelCapabilities.model_validate(value or {})
        except ValidationError:
            self.close()
            raise UserCodeError("did not describe itself as the exchange asks") from None

    def _send_examples(self, examples: Examples, include_targets: bool) -> str:
        """Send `examples` unless the worker has them, and return their name in the worker."""
        for name, (reference, has_targets, _) in self._sent_examples.items():
            if reference() is examples and has_targets >= include_targets:
                return name
        arrays = {"x": examples.get_inputs()} | (
            {"y": examples.get_targets()} if include_targets else {}
        )
        name, byte_count = (
            str(next(self._example_ids)),
            sum(item.nbytes for item in arrays.values()),
        )
        free_bytes, evicted_names = self.job.sandbox_memory_gb * 1e9 / 4 - byte_count, []
        for cached_name, (reference, _, cached_bytes) in reversed(self._sent_examples.items()):
            if reference() is None or (free_bytes := free_bytes - cached_bytes) < 0:
                evicted_names.append(cached_name)
        header: JsonObject = {
            "call": "rows",
            "rows": name,
            "count": len(examples),
            "forget": evicted_names,
        }
        self._send_request(
            header, _to_arrow_stream(arrays) if isinstance(self._runner, Sandbox) else arrays, {}
        )
        self._sent_examples = {
            key: item for key, item in self._sent_examples.items() if key not in evicted_names
        }
        self._sent_examples[name] = weakref.ref(examples), include_targets, byte_count
        return name

    def _send_request(
        self, header: JsonObject, arrays: Arrays, expected_layout: ArrayLayout | None
    ) -> tuple[JsonValue, Arrays]:
        def validate_layout(layout: ArrayLayout) -> None:
            if expected_layout is not None and not (
                is_serialized_model(expected_layout) and is_serialized_model(layout)
            ):
                if layout != expected_layout:
                    raise UserCodeError(
                        "gave arrays of other names, shapes or types than were declared"
                    )
            elif count_layout_bytes(layout) > (limit_gb := self.job.sandbox_output_gb) * 1e9:
                raise UserCodeError(
                    f"gave a model of more than {limit_gb:g} GB (sandbox_output_gb)"
                )

        assert self._runner
        send = (
            self._runner.send_request
            if isinstance(self._runner, Sandbox)
            else self._call_in_process
        )
        try:
            return send(dict(header), arrays, validate_layout)
        except BaseException:
            self.close()
            raise

    def _call_in_process(
        self, header: JsonObject, arrays: Arrays, validate_layout: Callable[[ArrayLayout], None]
    ) -> tuple[JsonValue, Arrays]:
        assert isinstance(self._runner, ModelWorker)
        if header["call"] != "rows":
            arrays = {name: np.array(values) for name, values in arrays.items()}
        try:
            with limit_blas_threads():
                value, reply_arrays = self._runner.handle_request(
                    json.loads(json.dumps(header)), arrays
                )
        except SkerryError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            user_frames = [
                f for f in frames if any(f.filename.endswith(f"/{n}") for n in self.job.code)
            ]
            location = (
                f" at line {user_frames[-1].lineno} of {user_frames[-1].filename.split('/')[-1]}"
                if user_frames
                else ""
            )
            description = ". ".join([repr(error), *getattr(error, "__notes__", ())])
            raise SkerryError(f"{self.job.model} failed{location}: {description}") from error
        validate_layout(get_array_layout(reply_arrays))
        return value, reply_arrays


def get_model_runner(job: Job) -> ModelRunner:
    """Return the active runner, or else a cached runner for the code and limits of `job`."""
    if runner := _ACTIVE_RUNNER.get():
        if (runner.job.model, runner.job.code) != (job.model, job.code):
            raise UserCodeError("is not the code that was approved")
        return runner
    key = job.model_dump_json(include={"model", *CustomModelSettings.model_fields}) + str(
        is_sandboxed(job)
    )
    runner = _RUNNER_CACHE[key] = (
        _RUNNER_CACHE.pop(key) if key in _RUNNER_CACHE else ModelRunner(job)
    )
    if len(_RUNNER_CACHE) > _MAX_CACHED_RUNNERS:
        _RUNNER_CACHE.pop(next(iter(_RUNNER_CACHE))).close()
    return runner


@atexit.register
def close_cached_runners() -> None:
    while _RUNNER_CACHE:
        _RUNNER_CACHE.popitem()[1].close()


def _to_arrow_stream(arrays: Arrays) -> Arrays:
    import polars as pl

    stream = io.BytesIO()
    columns = [pl.Series(name, np.ascontiguousarray(v, np.float32)) for name, v in arrays.items()]
    pl.DataFrame(columns).write_ipc_stream(stream, compat_level=pl.CompatLevel.oldest())
    return {"arrow": np.frombuffer(stream.getbuffer(), np.uint8)}
