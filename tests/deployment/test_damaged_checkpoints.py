"""A node with a damaged reply log rejects that run, and still serves other runs."""

import pytest
from deployment.rig import ThreadedDeployment, wait_until

from skerry.errors import SkerryError
from skerry.federation import step


@step(id="test_damaged_checkpoints.return_one", discloses="test values")
def return_one(owner):
    return {"x": 1}


@pytest.mark.parametrize("size", [None, 0, 5000], ids=["deleted", "emptied", "truncated"])
def test_a_node_does_not_reply_after_losing_its_checkpoints(size, tmp_path, caplog):
    with ThreadedDeployment(tmp_path) as deployment:

        def run_program(federation):
            federation.run_once("first", lambda: federation.sum(return_one))
            federation.run_once("stop", lambda: deployment.stop_node("c") or {})
            return federation.sum(return_one)

        run = deployment.submit_program(run_program)
        wait_until(lambda: "c" not in deployment.nodes)
        wait_until(lambda: deployment.client.progress(run).waiting_for == ["c"])
        path = tmp_path / "c/runs" / run / "work/checkpoints.db"
        path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
        deployment.start_node("c")
        with pytest.raises(SkerryError):
            deployment.wait_for_result(run)
        assert f"{path} is damaged" in caplog.text and "Submit the job again" in caplog.text
        assert deployment.run_program(lambda federation: federation.sum(return_one))["x"] == 3
