"""What the hub receives, and what nodes do when asked for more than they approved."""

import io
import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from deployment.rig import ThreadedDeployment, wait_until
from scipy import stats

from skerry.errors import SkerryError
from skerry.federation import StepCall, step
from skerry.hub import replies
from skerry.storage.checkpoints import CheckpointStorageError
from skerry.training.privacy import compute_private_updates

SIZE = 20_000
PRIVATE_SETTINGS = {
    "model": "mlp",
    "privacy": "owner",
    "epsilon": 8,
    "rounds": 2,
    "valid_from": "2024-01-12",
}
PRIVATE_SETTINGS |= {"test_from": "2024-01-14", "bounds": ["level=0:50", "wind=0:15"]}
DRAWN_VALUES = defaultdict(list)


@step(id="test_secrecy.draw_random_values", discloses="test values", partial=True)
def draw_random_values(owner, salt=0):
    """Return different values on every call, as a step with privacy noise does."""
    DRAWN_VALUES[owner.name].append(np.random.default_rng().integers(0, 10, SIZE))
    return {"x": DRAWN_VALUES[owner.name][-1]}


@step(id="test_secrecy.return_one", discloses="test values")
def return_one(owner):
    return {"x": 1}


@step(id="test_secrecy.raise_secret", discloses="test values")
def raise_secret(owner):
    raise SkerryError("the secret value is 8675309")


@pytest.fixture
def deployment(tmp_path):
    DRAWN_VALUES.clear()
    with ThreadedDeployment(tmp_path, "abcd") as deployment:
        yield deployment


@pytest.fixture
def received(monkeypatch):
    """Record the raw bodies of each owner's replies to sums of `draw_random_values`."""
    bodies, accumulate_reply = defaultdict(list), replies._accumulate_masked_reply

    async def record_reply(pending, owner, body):
        data = bytes(await body.read_bytes(2**30))
        if pending.task.step == draw_random_values.id:
            bodies[owner].append(data)

        async def replay_body():
            yield data

        await accumulate_reply(pending, owner, replies.BodyReader(replay_body()))

    monkeypatch.setattr(replies, "_accumulate_masked_reply", record_reply)
    return bodies


def parse_masked_words(body):
    stream = io.BytesIO(body)
    header = json.loads(stream.read(int.from_bytes(stream.read(4), "little")))
    assert header == {"layout": {"x": ["int64", [SIZE]]}}
    return np.frombuffer(stream.read(), "<u8")[:SIZE]


def is_uniform(values):
    columns = values.view(np.uint8).reshape(-1, 8).T
    return all(
        stats.chisquare(np.bincount(column, minlength=256)).pvalue > 1e-9 for column in columns
    )


def test_replies_and_their_partial_sums_look_uniform_and_the_total_is_right(deployment, received):
    first, _ = deployment.run_program(
        lambda federation: [federation.sum(draw_random_values) for _ in range(2)]
    )
    deployment.run_program(lambda federation: federation.sum(draw_random_values))
    expected = sum(DRAWN_VALUES[owner][0] for owner in "abcd")
    np.testing.assert_array_equal(first["x"], expected)

    masked = np.array([[parse_masked_words(body) for body in received[owner]] for owner in "abcd"])
    np.testing.assert_array_equal(masked[:, 0].sum(0), expected)
    assert not is_uniform(masked[:, 0].sum(0))
    for subset in range(1, 15):
        assert is_uniform(masked[[bool(subset >> i & 1) for i in range(4)], 0].sum(0))
    # Masks are not reused by the next call, nor by the same call in the next run.
    assert is_uniform(masked[0, 0] - masked[0, 1])
    assert is_uniform(masked[0, 0] - masked[0, 2])


def test_repeating_a_call_after_a_restart_returns_the_same_bytes(deployment, received):
    totals = []

    def run_program(federation):
        totals.append(federation.sum(draw_random_values)["x"])
        if len(totals) < 3:
            deployment.stop_node("a")
            deployment.start_node("a")
            raise CheckpointStorageError("the hub lost this round")
        return {}

    deployment.run_program(run_program)
    for owner in "abcd":
        assert len(DRAWN_VALUES[owner]) == 1
        assert len(received[owner]) == 3
        assert len(set(received[owner])) == 1
    np.testing.assert_array_equal(totals[0], totals[2])


@pytest.mark.parametrize("change", [{"owners": ("a", "b", "c")}, {"args": {"salt": 1}}])
def test_a_call_never_gets_a_second_distinct_reply(deployment, received, change):
    def run_program(federation):
        call = StepCall("#1", draw_random_values, {}, federation.owners)
        federation.transport.dispatch_call("sum", call)
        federation.transport.dispatch_call("sum", replace(call, **change))

    with pytest.raises(SkerryError, match="has already answered #1"):
        deployment.wait_for_result(
            deployment.approve_run(deployment.submit_program(run_program, quorum=3))
        )
    assert [len(bodies) for bodies in received.values()] == [1] * 4


def test_an_owner_that_is_late_for_a_quorum_sends_nothing_and_then_rejoins(deployment, received):
    def run_program(federation):
        deployment.stop_node("d")
        without = federation.sum(draw_random_values)["x"]
        deployment.start_node("d")
        federation.sum(return_one)
        return {"without": without, "with": federation.sum(draw_random_values)["x"]}

    run = deployment.approve_run(deployment.submit_program(run_program, quorum=3, grace="2s"))
    result = deployment.wait_for_result(run)
    np.testing.assert_array_equal(result["without"], sum(DRAWN_VALUES[owner][0] for owner in "abc"))
    np.testing.assert_array_equal(result["with"], sum(DRAWN_VALUES[owner][-1] for owner in "abcd"))
    assert deployment.read_experiment_result(run).run_result.absences == {"d": 1}
    reply_counts = {owner: len(bodies) for owner, bodies in received.items()}
    assert reply_counts == {"a": 2, "b": 2, "c": 2, "d": 1}


def test_without_a_quorum_a_drop_out_leaves_the_hub_with_noise(deployment, received):
    def run_program(federation):
        deployment.stop_node("d")
        return federation.sum(draw_random_values)

    run = deployment.submit_program(run_program)
    wait_until(lambda: len(received) == 3 and deployment.client.progress(run).waiting_for == ["d"])
    assert is_uniform(sum(parse_masked_words(received[owner][0]) for owner in "abc"))
    deployment.start_node("d")
    np.testing.assert_array_equal(
        deployment.wait_for_result(run)["x"], sum(DRAWN_VALUES[owner][0] for owner in "abcd")
    )


def test_nodes_reject_calls_that_the_job_did_not_declare(deployment, received):
    for program, job, reason in [
        (lambda federation: federation.gather(draw_random_values), {}, "approved only sums"),
        (
            lambda federation: federation.sum(draw_random_values, among="abc"),
            {},
            "leaves out some owners",
        ),
        (
            lambda federation: federation.sum(return_one, among="abc"),
            {"quorum": 3},
            "leaves out some owners",
        ),
        (
            lambda federation: federation.transport.dispatch_call(
                "sum", StepCall("#1", draw_random_values, {}, ("a",))
            ),
            {"quorum": 3},
            "3 owners in every",
        ),
        (
            lambda federation: federation.transport.dispatch_call(
                "sum", StepCall("#1", draw_random_values, {}, ("a",) * 4)
            ),
            {},
            "did not approve",
        ),
        (
            lambda federation: federation.sum(replace(draw_random_values, id="os:system")),
            {},
            "has no step",
        ),
        (
            lambda federation: federation.sum(return_one),
            PRIVATE_SETTINGS,
            "a private job does not send",
        ),
        (
            lambda federation: federation.sum(compute_private_updates, {"among": 1000}),
            PRIVATE_SETTINGS,
            "calibrated for 1000 owners, but the sum has 4",
        ),
    ]:
        run = deployment.submit_program(program, **job)
        with pytest.raises(SkerryError, match=reason):
            deployment.wait_for_result(deployment.approve_run(run) if "quorum" in job else run)
    assert not received
    assert not DRAWN_VALUES


def test_an_error_in_a_step_stays_with_its_owner(deployment, caplog):
    expected = r"^[a-d]: It failed at test_secrecy.raise_secret. Its log says why.$"
    with pytest.raises(SkerryError, match=expected):
        deployment.run_program(lambda federation: federation.sum(raise_secret))
    assert "8675309" in caplog.text
