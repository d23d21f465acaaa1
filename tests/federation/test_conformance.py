"""Conformance tests for every transport.

Each transport's context manager yields `run(program)`, which calls `program(federation)` for the
owners a, b and c, and resumes it from its checkpoints after a CheckpointStorageError.
"""

import os
import signal
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from deployment.rig import ThreadedDeployment
from namespaces import isolate_network

from skerry.errors import SkerryError
from skerry.federation import (
    CheckpointStore,
    InProcessFederation,
    RoundState,
    batched_step,
    create_rng,
    step,
)
from skerry.storage.checkpoints import CheckpointStorageError


@contextmanager
def open_in_process_transport(directory):
    run_indices = count()

    def run(program):
        path = directory / f"{next(run_indices)}.db"
        while True:
            with suppress(CheckpointStorageError):
                return program(
                    InProcessFederation(dict.fromkeys("abc"), CheckpointStore(path, durable=True))
                )

    yield run


@contextmanager
def open_hub_transport(directory):
    with ThreadedDeployment(directory) as deployment:
        # A job that declares individual replies and sampling, which each owner must approve.
        job = {"model": "trees", "method": "round-robin", "quorum": 3}
        yield lambda program: deployment.wait_for_result(
            deployment.approve_run(deployment.submit_program(program, **job))
        )


@contextmanager
def open_dask_transport(directory):
    """Start three worker processes, with one shard per owner."""
    pytest.importorskip("distributed")
    from skerry.federation.dask import DaskFederation, OwnerShard
    from skerry.pipeline.cluster import connect_cluster

    run_indices = count()
    with pytest.MonkeyPatch.context() as patch, isolate_network(), ExitStack() as stack:
        patch.syspath_prepend(Path(__file__).parents[2])  # for workers to import this module
        client = stack.enter_context(connect_cluster("local", workers=3))
        shards = [OwnerShard((name,), client.submit(dict.fromkeys, name)) for name in "abc"]

        def run(program):
            path = directory / f"{next(run_indices)}.db"
            while True:
                with suppress(CheckpointStorageError):
                    return program(
                        DaskFederation(client, shards, CheckpointStore(path, durable=True))
                    )

        yield run


@pytest.fixture(
    scope="module", params=[open_in_process_transport, open_hub_transport, open_dask_transport]
)
def run(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("federation")) as run:
        yield run


def create_reply(name):
    rng = create_rng(0, name)
    return {
        "weights": rng.normal(size=(300, 200)).astype(np.float32),
        "statistics": rng.uniform(1, 2, 3) * [1e19, 1, 1e-10],
        "count": np.array(rng.integers(2**60)),
        "bins": rng.integers(-(2**29), 2**29, 5, np.int32),
        "flags": rng.random(4) < 0.5,
        "empty": np.zeros((0, 2)),
        "transposed": rng.normal(size=(2, 3)).T,
    }


@step(id="test_conformance.return_values", discloses="test values")
def return_values(owner):
    return create_reply(owner.name)


@batched_step(id="test_conformance.scale_names", discloses="test values")
def scale_names(owners, scaling):
    yield owners, {"x": np.stack([scaling["factors"][0] * ord(owner.name) for owner in owners])}


@step(id="test_conformance.return_invalid_reply", discloses="test values")
def return_invalid_reply(owner, faulty_owner, reply):
    return reply if owner.name == faulty_owner else {"x": np.zeros(3)}


@step(id="test_conformance.return_nothing", discloses="nothing")
def return_nothing(owner):
    return {}


@step(id="test_conformance.add_to_memory", discloses="test values")
def add_to_memory(owner, increment):
    owner.memory["sum"] = owner.memory.get("sum", 0) + increment
    return {"sum": owner.memory["sum"]}


@step(id="test_conformance.count_alone", discloses="test values")
def count_alone(owner):
    return {"total": owner.alone("alone").run_rounds("count", CountingMethod()).total}


@step(id="test_conformance.kill_worker", discloses="test values")
def kill_worker(owner, kill_directory, max_kills):
    """At owner b, corrupt memory and kill the process, logging each kill as a file."""
    if owner.name == "b" and len(list(Path(kill_directory).iterdir())) < max_kills:
        owner.memory["sum"] = -1000
        Path(kill_directory, str(os.getpid())).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"sum": owner.memory.get("sum", 0)}


class CountingState(RoundState, id="test_conformance.counting_state"):
    total: int = 0
    round_index: int = 0


@dataclass
class CountingMethod:
    rounds: int = 4
    inject_fault: object = None

    def initialize_state(self, federation):
        return CountingState()

    def run_round(self, federation, state):
        first = federation.sum(add_to_memory, {"increment": 1})["sum"]
        if self.inject_fault:
            self.inject_fault(state.round_index)
        second = federation.sum(add_to_memory, {"increment": int(first)})["sum"]
        return CountingState(total=state.total + int(second), round_index=state.round_index + 1)


def compute_expected_total(owners):
    total = memory = 0
    for _ in range(4):
        memory += 1 + (memory + 1) * owners
        total += memory * owners
    return total


def test_a_sum_keeps_names_shapes_and_types(run):
    total = run(lambda federation: federation.sum(return_values))
    assert list(total) == list(create_reply("a"))
    for name, actual in total.items():
        replies = np.stack([create_reply(owner)[name] for owner in "abc"])
        assert actual.shape == replies.shape[1:]
        if replies.dtype.kind == "f":
            assert actual.dtype == replies.dtype
            rtol, atol = (2e-7, 1e-10) if replies.dtype == np.float32 else (1e-14, 0)
            np.testing.assert_allclose(actual, replies.sum(0, dtype=float), rtol, atol)
        else:
            assert actual.dtype == np.int64
            np.testing.assert_array_equal(actual, replies.sum(0, dtype=np.int64))


def test_gather_returns_the_replies_of_the_selected_owners(run):
    replies = run(lambda federation: federation.gather(return_values, among=["c", "a"]))
    assert list(replies) == ["a", "c"]
    for owner, reply in replies.items():
        for name, value in create_reply(owner).items():
            np.testing.assert_array_equal(reply[name], value, strict=True)


def test_nested_arguments_reach_a_batched_step(run):
    args = {"scaling": {"factors": [np.array([1, 10])]}}
    assert run(lambda federation: federation.sum(scale_names, args))["x"].tolist() == [294, 2940]


def test_a_step_may_reply_with_nothing(run):
    assert run(lambda federation: federation.sum(return_nothing)) == {}


@pytest.mark.parametrize(
    ("operation", "reply", "message"),
    [
        ("sum", {"x": np.array([0, np.nan, 0])}, "are not finite"),
        ("gather", {"x": np.array([0, np.inf, 0])}, "are not finite"),
        ("sum", {"x": np.zeros(1)}, "differ"),
        ("sum", {"x": np.zeros(3, np.float32)}, "differ"),
        ("sum", {"y": np.zeros(3)}, "differ"),
    ],
)
def test_an_invalid_reply_is_rejected_and_its_owner_named(run, operation, reply, message):
    with pytest.raises(SkerryError, match=f"from b {message}"):
        run(
            lambda federation: getattr(federation, operation)(
                return_invalid_reply, {"faulty_owner": "b", "reply": reply}
            )
        )


def test_a_run_resumes_in_mid_round_with_the_same_memory(run):
    started_rounds = []

    def inject_fault(round_index):
        started_rounds.append(round_index)
        if started_rounds == [0, 1, 2]:
            raise CheckpointStorageError("crashed")

    result = run(
        lambda federation: federation.run_rounds("count", CountingMethod(inject_fault=inject_fault))
    )
    assert started_rounds == [0, 1, 2, 2, 3]
    assert result.total == compute_expected_total(3)


def test_a_single_owner_federation_has_separate_memory(run):
    def run_program(federation):
        federation.sum(add_to_memory, {"increment": 5})
        return {**federation.sum(count_alone), **federation.sum(add_to_memory, {"increment": 0})}

    result = run(run_program)
    assert (result["total"], result["sum"]) == (3 * compute_expected_total(1), 15)


@pytest.mark.parametrize("run", [open_dask_transport], indirect=True)
def test_a_worker_killed_in_mid_round_does_not_change_the_result(run, tmp_path):
    def run_program(federation):
        def inject_fault(round_index):
            if round_index == 2:
                federation.sum(kill_worker, {"kill_directory": str(tmp_path), "max_kills": 1})

        return federation.run_rounds("count", CountingMethod(inject_fault=inject_fault))

    assert run(run_program).total == compute_expected_total(3)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("run", [open_dask_transport], indirect=True)
def test_a_step_that_kills_every_worker_ends_the_run(run, tmp_path):
    # Other owners are named too if they shared each of those workers.
    with pytest.raises(SkerryError, match=r"that held .*\bb\b.* died repeatedly"):
        run(
            lambda federation: federation.sum(
                kill_worker, {"kill_directory": str(tmp_path), "max_kills": 99}
            )
        )
    assert len(list(tmp_path.iterdir())) == 3
