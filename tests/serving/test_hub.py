"""The registry, keys, downloads, sharing and competitions, on a real hub."""

from decimal import Decimal

import pytest
from deployment.rig import wait_until
from polars.testing import assert_frame_equal
from serving.hubs import SCRIPT_COLUMN, make_unsafe_name_frame

import skerry
from skerry.cli import app
from skerry.client.connection import RequestRejectedError
from skerry.client.hub_client import join_hub
from skerry.config import Job
from skerry.errors import SkerryError
from skerry.node.approvals import ApprovalRequest
from skerry.serving.model_cache import ModelCache


def run_command(rig, member, *arguments):
    app([*map(str, arguments), "--hub", str(rig.directory / member)], result_action="return_value")


def test_a_client_recognizes_an_owners_directory(rig, tmp_path):
    (tmp_path / "b").mkdir()
    make_unsafe_name_frame(9).write_csv(file := tmp_path / "b" / "roof.csv")
    assert rig.get_client("a").model("level").predict(file).row(0)[:2] == ("b", "roof")


def test_the_hub_predicts_as_the_model_does_locally(rig, tmp_path, capsys):
    new_data, predictor = make_unsafe_name_frame(9), rig.load_predictor(rig.first_run)
    for member in "a", "analyst":
        assert_frame_equal(
            rig.get_client(member).model("level").predict(new_data), predictor.predict(new_data)
        )
    (version,) = [
        candidate
        for candidate in rig.get_client("b").models.versions()
        if candidate.name == "level"
    ]
    assert (version.run, version.owners, version.current) == (rig.first_run, ["a", "b", "c"], True)
    assert version.scores["federated"] < version.scores["naive"]
    new_data.write_csv(tmp_path / "new.csv")
    run_command(rig, "a", "predict", "level", tmp_path / "new.csv")
    assert (
        capsys.readouterr().out.splitlines()[1].startswith("new,new,0,2024-01-01T00:00:00,'=1+1,")
    )


def test_promotion_rollback_and_retirement_persist_across_a_restart(rig, capsys):
    runs = [rig.train_model(name="kept"), rig.train_model(name="kept", inputs=["temp"])]
    token = rig.get_token("a")

    def get_served_version(**version):
        return rig.post_prediction(token, "kept", **version).json().get("version")

    assert (get_served_version(), get_served_version(version=2), get_served_version(version=3)) == (
        1,
        2,
        None,
    )
    assert (
        rig.post_prediction(token, "kept").json()
        != rig.post_prediction(token, "kept", version=2).json()
    )
    with pytest.raises(RequestRejectedError, match="You have no model kept"):
        rig.get_client("analyst").models.promote("kept", 2)
    run_command(rig, "b", "models", "promote", "kept", 2)
    key = rig.get_client("a").models.new_key("kept")
    rig.stop_hub()
    rig.start_hub()
    assert rig.post_prediction(key, "kept").json()["version"] == 2
    assert [
        record.calls for record in rig.get_client("a").models.usage() if record.model == "kept"
    ] == [5]
    run_command(rig, "b", "models", "rollback", "kept")
    assert get_served_version() == 1
    with pytest.raises(RequestRejectedError, match="No other version"):
        rig.client.models.roll_back("kept")
    run_command(rig, "b", "models", "promote", "kept", 2)
    run_command(rig, "c", "models", "retire", "kept", 2)
    assert (get_served_version(), rig.post_prediction(token, "kept", version=2).status_code) == (
        1,
        409,
    )
    run_command(rig, "a", "models")
    assert f"* kept 1  ready  regress =1+1, run {runs[0]}" in capsys.readouterr().out


def test_weights_reach_an_author_only_if_the_owners_approved_that(rig, tmp_path):
    analyst, weights = (
        rig.get_client("analyst"),
        rig.load_predictor(rig.first_run).pipeline.model.weights,
    )
    assert (
        weights.tobytes() not in analyst._send_run_request(rig.first_run, "GET", "/outcome").content
    )
    assert (
        weights.tobytes()
        in rig.get_client("a")._send_run_request(rig.first_run, "GET", "/outcome").content
    )
    withheld = skerry.load(analyst.result(rig.first_run).save(tmp_path))
    assert withheld.scores.height
    with pytest.raises(SkerryError, match="stayed on the hub"):
        withheld.predict(make_unsafe_name_frame(9))

    run = rig.train_model(author="analyst", approve=True, name="taken", download=True)
    assert (
        "gets the model's weights"
        in ApprovalRequest.find_by_run(rig.directory / "a", run).concerns[0]
    )
    assert_frame_equal(
        analyst.result(run).predict(make_unsafe_name_frame(9)),
        rig.load_predictor(run).predict(make_unsafe_name_frame(9)),
    )


def test_an_api_key_authorizes_only_its_model(rig):
    rig.train_model(name="other")
    models = rig.get_client("a").models
    old_key, key = models.new_key("level"), models.new_key("level")
    assert [rig.post_prediction(token).status_code for token in (old_key, key)] == [401, 200]
    assert rig.post_prediction(key, "other").status_code == 404
    assert rig.http.get("/v1/runs", headers={"Authorization": f"Bearer {key}"}).status_code == 401
    assert key.encode() not in (rig.directory / "hub" / "hub.db").read_bytes()
    models.void_key("level")
    assert rig.post_prediction(key).status_code == 401


def test_a_share_requires_every_owners_consent_and_enforces_its_quota(rig, capsys):
    token = join_hub(rig.directory / "buyer", rig.client.invite("buyer", "outsider")).token
    buyer = rig.get_client("buyer").models
    assert rig.get_client("a").models.share("level", "buyer", 9, 0.1) == ["b", "c"]
    assert rig.get_client("b").models.share("level", "buyer", 3, 0.1) == ["a", "c"]
    assert rig.get_client("a").models.share("level", "buyer", 3, 0.1) == ["c"]
    assert (rig.post_prediction(token).status_code, buyer.versions()) == (404, [])
    run_command(rig, "c", "models", "share", "level", "buyer", "--quota", 3, "--price", "0.10")
    assert [(version.name, version.owners, version.scores) for version in buyer.versions()] == [
        ("level", [], {})
    ]
    assert rig.get_client("buyer").model("level").schema.owners == []

    key = buyer.new_key("level")
    assert rig.post_prediction(key, rows=[{"temp": "hot"}]).status_code == 422
    responses = [
        rig.post_prediction(key, rows=[{"temp": 1, SCRIPT_COLUMN: 2}] * 2) for _ in range(4)
    ]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert int(responses[-1].headers["Retry-After"]) > 0
    (record,) = buyer.usage()
    assert (record.calls, record.rows, record.amount) == (3, 6, Decimal("0.3"))
    run_command(rig, "b", "models", "usage", "--month", record.month)
    assert f"{record.month},level,buyer,3,6,0.1,0.3" in capsys.readouterr().out

    run_command(rig, "b", "models", "unshare", "level", "buyer")
    assert rig.post_prediction(key).status_code == 404
    rig.client.revoke("buyer")
    assert rig.post_prediction(key).status_code == 401


def test_an_outsider_competes_and_gets_neither_data_nor_weights(rig, tmp_path, capsys):
    rig.train_model(name="contest")
    outsider, entry = rig.get_client("outsider"), Job.of(model="trees", trees=2)
    assert [rig.get_client(owner).models.open("contest", 1) for owner in "ab"] == [
        ["b", "c"],
        ["c"],
    ]
    assert outsider.models.competitions() == []
    with pytest.raises(RequestRejectedError, match="No competition"):
        outsider.models.enter("contest", entry)
    run_command(rig, "c", "competitions", "open", "contest", "--daily", 1)
    with pytest.raises(RequestRejectedError, match="Leave out download, where"):
        outsider.models.enter("contest", entry.replace(download=True, where="temp>3"))

    (tmp_path / "job.toml").write_text('model = "trees"\ntrees = 2')
    run_command(rig, "outsider", "competitions", "enter", "contest", tmp_path / "job.toml")
    rig.wait_for_result(run := capsys.readouterr().out.split()[-1])
    assert ApprovalRequest.find_by_run(rig.directory / "a", run).terms.author == "outsider"
    (competition,) = wait_until(outsider.models.competitions)
    assert competition.columns == {"temp": "number", SCRIPT_COLUMN: "number"}
    assert [
        (result.author, result.score > competition.baseline) for result in competition.entries
    ] == [("outsider", True)]
    with pytest.raises(RequestRejectedError, match="1 entries a day") as rejection:
        outsider.models.enter("contest", entry)
    assert rejection.value.status == 429
    assert rig.post_prediction(rig.get_token("outsider"), "contest", version=2).status_code == 404
    assert rig.post_prediction(rig.get_token("a"), "contest", version=2).status_code == 200
    with pytest.raises(RequestRejectedError, match="outsider"):
        outsider.result(run)
    run_command(rig, "outsider", "competitions")
    assert "outsider: trees, done" in capsys.readouterr().out
    run_command(rig, "a", "competitions", "close", "contest")
    assert outsider.models.competitions() == []


def test_the_cache_evicts_the_least_recently_used_model():
    cache, loaded = ModelCache(2), []
    for key in "abacab":
        cache.get_or_load(key, lambda key=key: loaded.append(key) or key)
    assert (loaded, len(cache)) == (list("abcb"), 2)
