"""Networks on tables: TabNet, and private jobs."""

import numpy as np
import polars as pl
import pytest
from tables.farms import get_score, make_farms, run_classification, run_regression

from skerry import SkerryError
from skerry.federation import InProcessFederation

torch = pytest.importorskip("torch")

PRIVATE_SETTINGS = {"model": "mlp", "privacy": "example", "epsilon": 8, "rounds": 3, "split": "row"}
BOUNDS = {"temp": (0, 20), "lice": (0, 8), "loss": (0, 16)}


def test_sparsemax_projects_onto_the_simplex():
    from skerry.models.networks.tabnet import compute_sparsemax

    scores = torch.tensor([[1.0, 0.8, -1.0], [5.0, 1.0, 0.0], [0.0, 0.0, 0.0]])
    expected = [[0.6, 0.4, 0], [1, 0, 0], [1 / 3] * 3]
    assert compute_sparsemax(scores).numpy() == pytest.approx(np.array(expected), abs=1e-6)


def test_tabnet_learns_and_its_masks_select_informative_columns():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(rng.normal(size=(3000, 12)), [f"v{index}" for index in range(12)])
    frame = frame.with_columns(loss=pl.col("v0") * pl.col("v1") + pl.col("v0"))
    data = {"a": frame[:1500], "b": frame[1500:]}
    run = run_regression(data, model="tabnet", rounds=15, finetune=0, refit=False)
    assert get_score(run, "rmse") < 0.4 * get_score(run, "rmse", "naive")
    explanation = run.findings.owner_results["a"].explanation
    assert explanation.masks.sum(1) == pytest.approx(1, abs=1e-4)
    attention = dict(zip(explanation.columns, explanation.masks.mean(0), strict=True))
    assert set(sorted(attention, key=attention.get)[-2:]) == {"v0", "v1"}


@pytest.mark.parametrize("settings", [{}, {"task": "classify", "threshold": 8}])
def test_private_job_sends_only_noisy_updates(settings, monkeypatch):
    step_ids, sum_replies = set(), InProcessFederation.sum

    def record_step(federation, step, *args, **kwargs):
        total = sum_replies(federation, step, *args, **kwargs)
        if total and len(federation.owners) > 1:
            step_ids.add(step.id)
        return total

    monkeypatch.setattr(InProcessFederation, "sum", record_step)
    run = run_regression(make_farms(), bounds=BOUNDS, **PRIVATE_SETTINGS, **settings)
    assert step_ids == {"training.compute_private_updates"}
    assert run.job.inputs == ("temp", "lice")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": "median"}, "does not learn the owners' classes or median"),
        ({"threshold": 8, "folds": 3}, "Leave out --folds"),
        ({"threshold": 8, "split": None}, "Give --valid-from and --test-from"),
        ({"threshold": 8, "inputs": "temp,method"}, "method has none"),
    ],
)
def test_private_job_rejects_data_dependent_settings(settings, message):
    with pytest.raises(SkerryError, match=message):
        run_classification(make_farms(), bounds=BOUNDS, **PRIVATE_SETTINGS | settings)
