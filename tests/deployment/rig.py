"""A real hub and nodes over TLS, in threads, that run a test's program as the experiment."""

import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from unittest.mock import patch

import numpy as np

from skerry.client.connection import RequestRejectedError
from skerry.client.hub_client import Client
from skerry.config import Job
from skerry.errors import SkerryError
from skerry.federation import TrafficSummary
from skerry.hub.run_results import read_run_result
from skerry.hub.server import open_hub_server
from skerry.hub.server_config import HubSettings
from skerry.node.agent import run_node_agent
from skerry.node.approvals import ApprovalRequest
from skerry.node.task_handler import TaskHandler
from skerry.pipeline import experiment
from skerry.pipeline.experiment import ExperimentResult
from skerry.protocol.jobs import parse_remote_job
from skerry.report.results import RunResult

DEFAULT_JOB = Job.of(target="level", model="linear", horizon="2h", lookback="6h")


class ProgramResult(ExperimentResult, id="rig.program_result"):
    """A result without scores or a model, which carries a program's return `value`."""

    value: object


def write_station(path, seed=0, hours=400, **constant_columns):
    """Write a synthetic hourly series to `path`, and return `path`."""
    rng, steps = np.random.default_rng(seed), np.arange(hours)
    wind = rng.normal(5, 2, hours)
    level = 20 + 5 * np.sin(steps * np.pi / 12) + np.roll(wind, 2) + rng.normal(0, 1, hours)
    times = [datetime(2024, 1, 1) + timedelta(hours=int(step)) for step in steps]
    constant_cells = "".join(f",{value}" for value in constant_columns.values())
    rows = [
        f"{t},{a:.3f},{b:.3f}{constant_cells}" for t, a, b in zip(times, level, wind, strict=True)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([",".join(["time", "level", "wind", *constant_columns]), *rows]))
    return path


def wait_until(condition, timeout=90):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return value


@contextmanager
def patch_experiment(program):
    """Make hubs in this process run `program(job, federation)`, and nodes save no results."""

    def run_experiment(job, federation):
        value = program(job, federation)
        return value if isinstance(value, ExperimentResult) else _wrap_program_value(value)

    with (
        patch.object(experiment, "run_experiment", run_experiment),
        patch.object(TaskHandler, "_save_run_result", lambda *_: None),
    ):
        yield


def _wrap_program_value(value):
    run_result = RunResult(
        owners=(),
        statistics=None,
        settings=(),
        scores={},
        personal_model_count=0,
        loss_curves={},
        skill_curves={},
        traffic=TrafficSummary(bytes_up={}, bytes_down=0, round_count=0),
    )
    return ProgramResult(
        run_result=run_result,
        pipeline=None,
        parameter_count=0,
        shared_parameter_count=0,
        value=value,
    )


class ThreadedDeployment:
    def __init__(self, directory, owners="abc", **hub_settings):
        self.directory, self.nodes, self.program = directory, {}, None
        self._hub_settings, self._cleanup = HubSettings(port=0, **hub_settings), ExitStack()
        self._cleanup.enter_context(
            patch_experiment(lambda _, federation: self.program(federation))
        )
        self.start_hub()
        self.client = self._cleanup.enter_context(Client(directory / "hub"))
        for name in owners:
            self.add_node(name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stop, _ in self.nodes.values():
            stop.set()
        self.stop_hub()
        for name in list(self.nodes):
            self.stop_node(name)
        self._cleanup.close()

    def start_hub(self):
        self._hub_cleanup = ExitStack()
        self.server = self._hub_cleanup.enter_context(
            open_hub_server(self.directory / "hub", self._hub_settings)
        )
        self.hub = self.server.hub
        self._hub_settings = self._hub_settings.replace(port=self.server.port)
        self._thread = threading.Thread(target=self.server.serve_forever, daemon=True)
        self._thread.start()
        wait_until(lambda: self.server.started)

    def stop_hub(self):
        self.server.should_exit = True
        self._thread.join()
        self._hub_cleanup.close()

    def add_node(self, name, data=None, **policy):
        data = data or write_station(self.directory / f"{name}.csv", len(self.nodes))
        policy = {"accept": "builtin", "data": [data], **policy}
        self.start_node(name, self.client.invite(name), **policy)
        wait_until(lambda: self.hub.task_queue.is_online(name))

    def start_node(self, name, invite=None, **policy):
        def run_node():
            with suppress(RequestRejectedError):
                run_node_agent(self.directory / name, invite, stop, **policy)

        stop, thread = threading.Event(), threading.Thread(target=run_node, daemon=True)
        self.nodes[name] = stop, thread
        thread.start()

    def stop_node(self, name):
        stop, thread = self.nodes.pop(name)
        stop.set()
        while thread.is_alive():
            # A newer poll ends the node's pending long poll.
            if not self.hub.task_queue.closed:
                with Client(self.directory / name) as client, suppress(RequestRejectedError):
                    client._send_request("GET", "/tasks")
            thread.join(0.2)

    def submit_program(self, program=lambda _: {}, **settings):
        self.program = program
        return self.client.submit(DEFAULT_JOB.replace(**settings))

    def wait_for_result(self, run):
        """Wait for `run` to end, and return its program's value or its `ExperimentResult`."""
        wait_until(lambda: self.get_status(run) in ("done", "failed", "cancelled", "paused"))
        if self.get_status(run) != "done":
            raise SkerryError(self.client.progress(run).reason)
        result = self.read_experiment_result(run)
        return result.value if isinstance(result, ProgramResult) else result

    def read_experiment_result(self, run):
        job = parse_remote_job(self.hub.database.find_run(run).job)
        return read_run_result(self.hub.scheduler.get_result_path(run), job)

    def run_program(self, program=lambda _: {}, **settings):
        return self.wait_for_result(self.submit_program(program, **settings))

    def get_status(self, run):
        return self.hub.database.find_run(run).status

    def approve_run(self, run, names=None, approved=True):
        for name in names or self.nodes:
            find_request = partial(ApprovalRequest.find_by_run, self.directory / name, run)
            wait_until(
                lambda find_request=find_request: find_request() or self.get_status(run) == "failed"
            )
            assert find_request(), self.client.progress(run).reason
            find_request().record_decision(self.directory / name, approved)
        return run
