"""A NumPy model with custom training, aggregation, learning rate decay and early stopping."""

import numpy as np

import skerry


def train(model, x, y, settings):
    for _ in range(10):
        errors = np.nan_to_num(model.predict(x) - y)
        model.weights -= settings["lr"] * x.T @ errors / len(x)


def aggregate_median(states, row_counts):
    return {"weights": np.median([state["weights"] for state in states], axis=0)}


def has_converged(history):
    return len(history) > 1 and history[-1]["loss"] > 0.99 * history[-2]["loss"]


@skerry.federated(
    get_state=lambda model: {"weights": model.weights},
    set_state=lambda model, state: setattr(model, "weights", state["weights"]),
    train=train,
    aggregate=aggregate_median,
    stop=has_converged,
    configure=lambda history: {"lr": 0.01 * 0.9 ** len(history)},
    revision="2",
)
class Linear:
    def __init__(self, inputs, outputs):
        self.weights = np.zeros((inputs, outputs), np.float32)

    def predict(self, x):
        return x @ self.weights
