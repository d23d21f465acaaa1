from copy import replace
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import SkerryError
from skerry.federation import (
    CheckpointStore,
    InProcessFederation,
    LoggedRoundState,
    OwnerRuntime,
    ProgressEvent,
    StepCall,
    get_step,
    quantiles,
    step,
)
from skerry.hub.loss_curves import LossCurves
from skerry.storage.serialization import pack_state, unpack_state


@step(id="test_rounds.accumulate_total", discloses="a running total")
def accumulate_total(owner, factor):
    owner.memory["total"] = owner.memory.get("total", 0) + factor * owner.data
    return {"total": owner.memory["total"]}


class CountingState(LoggedRoundState[int], id="test_rounds.counting_state"):
    round_count: int = 0

    def get_validation_loss(self):
        return 1 / self.entry


@dataclass
class CountingMethod:
    """Is interrupted in round `stop_at`, after the owners' memory has changed."""

    stop_at: int = -1
    rounds = 5

    def initialize_state(self, federation):
        return CountingState()

    def run_round(self, federation, state):
        total = int(federation.sum(accumulate_total, {"factor": state.round_count + 1})["total"])
        if state.round_count == self.stop_at:
            raise KeyboardInterrupt
        return replace(state, round_count=state.round_count + 1, entry=total, done=total > 1000)


@pytest.mark.parametrize("stop_at", range(5))
def test_a_repeated_round_starts_from_the_same_memory(tmp_path, stop_at):
    data, checkpoints = {"a": 1, "b": 10}, CheckpointStore(tmp_path / "progress")
    with pytest.raises(KeyboardInterrupt):
        InProcessFederation(data, checkpoints).run_rounds("count", CountingMethod(stop_at))
    checkpoints.flush()

    events, losses = [], [None, 1 / 11, 1 / 33, 1 / 66, 1 / 110]
    resumed = InProcessFederation(data, CheckpointStore(tmp_path / "progress"), events.append)
    assert resumed.run_rounds("count", CountingMethod()).entries == (11, 33, 66, 110, 165)
    assert events[0] == ProgressEvent(None, None, "count", stop_at, 5, losses[stop_at])
    assert resumed.bytes_up == {"a running total": {"a": 40, "b": 40}}


def test_rounds_stop_when_the_state_is_done():
    events = []
    federation = InProcessFederation({"a": 500}, None, events.append)
    assert federation.run_rounds("count", CountingMethod()).entries == (500, 1500)
    assert (events[-1].completed_rounds, events[-1].max_rounds) == (2, 2)


def test_events_have_the_innermost_phase_and_the_single_owner():
    events = []
    federation = InProcessFederation({"a": 1}, None, events.append)
    with federation.enter_phase("outer"):
        with federation.enter_phase("inner"):
            federation.members["a"].alone("alone").run_rounds("count", CountingMethod())
        assert federation.run_once("empty", lambda: None) is None
    assert [(event.phase, event.owner, event.method) for event in events] == [
        ("outer", None, None),
        ("inner", None, None),
        *[("inner", "a", "count")] * 6,
        *[("outer", None, None)] * 2,
    ]


def test_loss_curves_hold_the_latest_federated_fit():
    curves = LossCurves()
    for phase, value in ("federated", 1), ("federated", 500), ("refit", 2):
        federation = InProcessFederation({"a": value}, None, curves.record_event)
        with federation.enter_phase(phase):
            federation.run_rounds("count", CountingMethod())
    assert curves.by_method == {"count": {1: 1 / 500, 2: 1 / 1500}}


def test_a_rollback_restores_the_last_collected_memory():
    runtime = OwnerRuntime({"a": 1}, CheckpointStore())
    call = StepCall("#1", accumulate_total, {"factor": 2}, ("a",))
    runtime.gather_replies(call)
    assert list(runtime.collect_memory_changes().values()) == [2]
    assert runtime.gather_replies(call)["a"]["total"] == 4
    runtime.roll_back_memory()
    assert runtime.owners["a"].memory == {"total": 2}
    assert runtime.collect_memory_changes() == {}


def test_traffic_is_a_serializable_snapshot():
    federation = InProcessFederation({"a": 1})
    federation.run_rounds("count", CountingMethod())
    traffic = federation.get_traffic()
    federation.sum(accumulate_total, {"factor": 1})
    restored = unpack_state(pack_state({"traffic": traffic}))["traffic"]
    assert restored.bytes_up == {"a running total": {"a": 40}}
    assert (restored.bytes_down, restored.round_count) == (40, 5)


def test_bytes_are_counted_as_sent_and_not_as_summed():
    federation = InProcessFederation({"a": np.ones(10, np.int32), "b": np.ones(10, np.int32)})
    federation.sum(accumulate_total, {"factor": 1})
    assert federation.bytes_up == {"a running total": {"a": 40, "b": 40}}


def test_a_reply_that_is_not_finite_names_its_owner():
    with pytest.raises(SkerryError, match="from b are not finite"):
        InProcessFederation({"a": 1.0, "b": np.nan}).sum(accumulate_total, {"factor": 1})


def test_a_reply_of_another_shape_is_not_broadcast():
    with pytest.raises(SkerryError, match="from b differ"):
        InProcessFederation({"a": np.ones(3), "b": np.ones(1)}).sum(accumulate_total, {"factor": 1})


@pytest.mark.parametrize(
    "name", ["os:system", "skerry.storage.serialization:pack_state", "linear.with_ones", ""]
)
def test_only_registered_step_ids_resolve(name):
    with pytest.raises(SkerryError, match="has no step"):
        get_step(name)


@given(st.lists(st.integers(-(2**37), 2**37), min_size=1, max_size=20))
def test_order_statistics_are_computed_from_counts(values):
    ordered = np.sort(values)
    ranks = np.arange(1, len(values) + 1)
    actual = quantiles.select_order_statistics(
        lambda edges: ordered.searchsorted(edges, "right"), ranks, -(2**37), 2**37
    )
    np.testing.assert_array_equal(actual, ordered)
