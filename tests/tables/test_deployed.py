"""Tabular jobs on a hub and nodes, with secure aggregation."""

from functools import partial

import pytest
from deployment.rig import ThreadedDeployment
from tables.farms import add_grade_column, make_farms, run_regression

from skerry.pipeline.experiment import run_experiment


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "classify", "target": "grade", "where": "area=3"},
        {"task": "classify", "threshold": "median", "folds": 2, "model": "trees", "trees": 3},
    ],
)
def test_hub_classes_and_scores_match_simulation(settings, tmp_path):
    paths = {name: tmp_path / f"{name}.csv" for name in "abc"}
    for name, frame in make_farms().items():
        frame = add_grade_column(frame) if "target" in settings else frame
        frame.with_columns(area=3).write_csv(paths[name])
    simulated = run_regression(paths, **settings)
    expected = simulated.findings.run_result
    with ThreadedDeployment(tmp_path, owners="") as rig:
        for name, path in paths.items():
            rig.add_node(name, path, accept="nothing")
        rig.program = partial(run_experiment, simulated.job)
        actual = rig.wait_for_result(rig.approve_run(rig.client.submit(simulated.job))).run_result
    assert actual.statistics.classes == expected.statistics.classes
    for metric, scores in actual.scores.items():
        assert scores == pytest.approx(expected.scores[metric][: len(scores)], abs=1e-4)
