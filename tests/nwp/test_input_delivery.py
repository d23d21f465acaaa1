"""NWP and site attributes reach a model in the same form on every route."""

import json

import polars as pl
import pytest
from deployment.rig import ThreadedDeployment
from nwp.forecasts import (
    HOUR,
    SETTINGS,
    START,
    make_observations,
    make_runs,
    read_tables,
    select_values,
)
from polars.testing import assert_frame_equal
from serving.hubs import start_model_server

import skerry
from skerry.cli.predict import write_predictions
from skerry.config import Job
from skerry.data.auxiliary_inputs import InputSources
from skerry.errors import SkerryError, SkerryWarning
from skerry.federation import InProcessFederation
from skerry.hub import differencing
from skerry.node import snapshots
from skerry.node.approvals import ApprovalRequest
from skerry.node.exposure_log import ExposureLog
from skerry.node.policy import Policy, PolicyViolationError
from skerry.pipeline import job_resolution
from skerry.pipeline.simulation import build_job_and_source
from skerry.pipeline.simulation_backends import InProcessBackend
from skerry.protocol.jobs import parse_remote_job
from skerry.protocol.messages import JobProposal

HOURS = 300
OBSERVATIONS = {name: make_observations(seed, HOURS) for seed, name in enumerate("abc")}
RUNS = {name: make_runs(seed, HOURS) for seed, name in enumerate("abc")}
STATIONS = pl.DataFrame({"site": [*"abc"], "elevation": [10, 20, 40]})


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    STATIONS.write_csv(directory / "stations.csv")
    for kind, frames in ("observations", OBSERVATIONS), ("nwp", RUNS):
        (directory / kind).mkdir()
        for name, frame in frames.items():
            frame.write_csv(directory / kind / f"{name}.csv")
    return directory


@pytest.fixture(scope="module")
def run(directory):
    paths = {"nwp": directory / "nwp", "site_metadata": directory / "stations.csv"}
    settings = SETTINGS | {"nwp_delay": "1h", "refit": False, "out": directory / "run"}
    return skerry.run(directory / "observations", **paths, **settings)


@pytest.fixture(scope="module")
def expected(run):
    return run.predict({"a": OBSERVATIONS["a"]}, nwp=RUNS["a"])


def test_the_forecast_follows_the_nwp(expected):
    future = make_observations(0, HOURS + 6)["power"][HOURS:]
    assert expected["predicted"].to_list() == pytest.approx(future.to_list(), abs=1)


def test_job_toml_resolves_to_the_same_job(run, directory):
    job, source = build_job_and_source(directory / "run" / "job.toml", None, {})
    backend = InProcessBackend(job_resolution.read_job_dataset(job, source))
    assert backend.resolve_job(job).to_toml() == run.job.to_toml()
    assert (job.nwp_variables, job.site_attributes) == (("wind",), ("elevation",))


def test_the_command_predicts_with_the_stored_attributes(expected, directory, tmp_path):
    OBSERVATIONS["a"].write_csv(path := tmp_path / "a.csv")
    write_predictions(directory / "run", path, nwp=[directory / "nwp"], out=tmp_path / "p.parquet")
    assert_frame_equal(pl.read_parquet(tmp_path / "p.parquet"), expected)
    predictor = skerry.load(directory / "run").predictor
    with pytest.warns(SkerryWarning, match="trained with NWP, and none was given"):
        assert predictor.read_tables(path)["a"].site_attributes.rows() == [("a", 10)]


def test_as_of_drops_the_runs_that_were_not_yet_delivered(run):
    sources = InputSources({"a": OBSERVATIONS["a"]}, RUNS["a"])
    with pytest.warns(SkerryWarning, match="was trained on data after"):
        table = run.predictor.read_tables(sources, as_of=START + 48 * HOUR)["a"]
    assert table.nwp.sites["a"].issue_times[-1].item() == START + 36 * HOUR


def test_prediction_rejects_another_site_or_other_variables(run, directory):
    rows = {"a": OBSERVATIONS["a"]}
    with pytest.raises(SkerryError, match="matches no site"):
        run.predict(rows, nwp=directory / "nwp" / "b.csv")
    with pytest.raises(SkerryError, match="needs the NWP variables wind, and the NWP has gust"):
        run.predict(rows, nwp=RUNS["a"].rename({"wind": "gust"}))


def test_a_served_model_gives_the_local_forecast(expected, directory):
    with start_model_server(directory / "run") as http:
        model = skerry.ServedModel.at(http.origin, "m", key=http.key)
        served = model.predict({"a": OBSERVATIONS["a"]}, nwp=RUNS["a"])
        frames = {"rows": OBSERVATIONS["a"], "nwp": RUNS["a"]}
        body = {name: json.loads(frame.write_json()) for name, frame in frames.items()}
        response = http.post("/predict?owner=a", json=body).json()
        rejected = http.post("/predict", json=body | {"nwp": [{"time": "2024-01-01", "wind": 1}]})
    assert_frame_equal(served, expected)
    predicted = [row["predicted"] for row in response["predictions"]]
    assert predicted == pytest.approx(expected["predicted"].to_list())
    assert rejected.status_code == 422 and "no issue time" in rejected.text


def test_grouped_owners_keep_their_sites_inputs():
    job, source = build_job_and_source(
        OBSERVATIONS, None, SETTINGS | {"nwp": RUNS, "site_metadata": STATIONS}
    )
    backend = InProcessBackend(job_resolution.read_job_dataset(job, source)).regroup_sites(1)
    (table,) = backend.dataset.tables.values()
    assert select_values(table, 0, [1], "c") == {"wind": [pytest.approx(RUNS["c"]["wind"][0])]}
    assert table.site_attributes.rows() == STATIONS.rows()


def test_a_node_reads_its_own_inputs_under_its_policy(directory, tmp_path):
    data, job = [directory / "observations" / "a.csv"], Job.of(**SETTINGS)
    policy = Policy.of(
        data=data, nwp=[directory / "nwp"], site_metadata=[directory / "stations.csv"]
    )
    schema = snapshots.read_node_data(policy, "x", job)[0].get_schema()
    assert (schema.nwp_units, schema.site_attributes) == ({"wind": ""}, ())
    job = job.replace(site_attributes="*")
    table, notes = snapshots.read_node_data(policy, "x", job)
    snapshots.save_snapshot(table, notes, tmp_path / "snapshot")
    restored = snapshots.load_snapshot(tmp_path / "snapshot")[0]
    assert restored.compute_digest("x") == table.compute_digest("x")
    assert restored.site_attributes.rows() == [("a", 10)]
    schema = snapshots.read_node_data(policy.replace(columns="power"), "x", job)[0].get_schema()
    assert not schema.nwp_units and not schema.site_attributes
    with pytest.raises(PolicyViolationError, match="cannot use its NWP"):
        snapshots.read_node_data(policy.replace(nwp=data), "x", job)
    with pytest.raises(SkerryError, match="cannot name a path, as nwp does"):
        parse_remote_job(SETTINGS | {"nwp": "/data"})


def test_names_that_a_job_makes_from_nwp_cells_need_approval(directory, tmp_path):
    RUNS["a"].with_columns(remark=pl.lit("secret")).write_csv(tmp_path / "a.csv")
    policy = Policy.of(data=[directory / "observations" / "a.csv"], nwp=[tmp_path / "a.csv"])
    job = Job.of(**SETTINGS, rename=["remark=variable", "wind=value"])
    table, _ = snapshots.read_node_data(policy, "x", job)
    assert snapshots.list_derived_column_names(policy, job, table) == ["secret"]


def test_nwp_that_changed_at_one_owner_is_a_differencing_risk(tmp_path):
    def find_risks(run_id, runs):
        job, tables, _ = read_tables(OBSERVATIONS, nwp=runs)
        task = job_resolution.create_task(job)
        federation = InProcessFederation({k: task.create_dataset(v) for k, v in tables.items()})
        proposal = JobProposal(author="x", job={}, owners=dict.fromkeys(tables, "0" * 64))
        histories = []
        for name, owner in federation.members.items():
            (tmp_path / name).mkdir(exist_ok=True)
            log = owner.cache["exposures"] = ExposureLog(tmp_path / name, run_id, proposal, job)
            histories.append(log.build_history(False))
        return differencing.commit_split_if_safe(job, federation, histories)

    assert find_risks("1" * 12, RUNS) == []
    (risk,) = find_risks("2" * 12, RUNS | {"a": RUNS["a"][18:]})
    assert "The cells of the NWP's wind differ" in risk


def test_a_hub_uses_the_nodes_nwp_and_asks_before_it_uses_attributes(directory, tmp_path):
    with ThreadedDeployment(tmp_path, owners="") as rig:
        for name in "abc":
            data = directory / "observations" / f"{name}.csv"
            rig.add_node(name, data, nwp=[directory / "nwp"])
        plain = rig.submit_program(**SETTINGS)
        rig.wait_for_result(plain)
        paths = {"site_metadata": directory / "stations.csv", "nwp_delay": HOUR}
        with_attributes = rig.approve_run(rig.submit_program(**SETTINGS, **paths), "a")
    request = ApprovalRequest.find_by_run(tmp_path / "a", plain)
    assert not request.concerns and "the same sums over its NWP: wind" in request.leaves
    concerns = " ".join(ApprovalRequest.find_by_run(tmp_path / "a", with_attributes).concerns)
    assert "site attributes elevation" in concerns and "in nwp_delay" in concerns
