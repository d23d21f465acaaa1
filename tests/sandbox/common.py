"""Synthetic data, and custom models whose `train` body a test supplies."""

from pathlib import Path
from textwrap import dedent, indent

import numpy as np
import polars as pl

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples" / "own-models"
FORECAST_SETTINGS = {"target": "level", "horizon": "2h", "lookback": "6h", "rounds": 4}

_MODEL_TEMPLATE = """
import os, sys, time
import numpy as np
import skerry

def train(model, x, y, settings):
{body}

@skerry.federated(train=train, get_state=vars, set_state=lambda m, s: vars(m).update(s))
class Model:
    def __init__(self, inputs, outputs):
        self.weights = np.zeros((inputs, outputs), np.float32)

    def predict(self, x):
        return x @ self.weights
"""


def render_model_source(body="pass"):
    return _MODEL_TEMPLATE.format(body=indent(dedent(body), "    "))


def make_custom_model_settings(body="pass"):
    return {"model": "m.py:Model", "code": {"m.py": render_model_source(body)}, "method": "fedavg"}


def make_owner_tables(row_count=150):
    """Return three owners' tables. The first has no row of the highest class of `kind`."""
    tables = {}
    for i, name in enumerate("abc"):
        rng = np.random.default_rng(i)
        u, v = rng.normal(size=(2, row_count))
        classes = np.digitize(u, [-0.5, 0.5 if i else 99])
        amount = 2 * u - v + rng.normal(0, 0.1, row_count)
        tables[name] = pl.DataFrame(
            {"u": u, "v": v, "amount": amount, "kind": classes, "up": u > v}
        )
    return tables


def get_score(run, metric="rmse", setting="federated"):
    scores = run.scores.filter(pl.col("lead").is_null(), owner="all", metric=metric)
    return scores.filter(setting=setting)["value"].item()
