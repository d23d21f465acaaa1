"""Server optimizers, which apply the aggregated update to the shared weights."""

import numpy as np

from skerry.config.training import TrainingSettings
from skerry.storage.serialization import Arrays


class ServerOptimizer:
    default_lr = 1.0

    def __init__(self, settings: TrainingSettings) -> None:
        self.lr = settings.server_lr or self.default_lr

    def compute_step(self, update: np.ndarray, moments: Arrays) -> tuple[np.ndarray, Arrays]:
        """Return the change in the weights for `update`, and the squared_update `moments`."""
        return update if self.lr == 1 else self.lr * update, moments


class FedAdam(ServerOptimizer):
    default_lr, beta1, beta2, tau = 0.01, 0.9, 0.99, 1e-3

    def compute_step(self, update: np.ndarray, moments: Arrays) -> tuple[np.ndarray, Arrays]:
        mean = self.beta1 * moments.get("mean", 0) + (1 - self.beta1) * update
        square = self.update_second_moment(moments.get("square", 0), update * update)
        return self.lr * mean / (np.sqrt(square) + self.tau), {"mean": mean, "square": square}

    def update_second_moment(
        self, moment: np.ndarray | float, squared_update: np.ndarray
    ) -> np.ndarray:
        return self.beta2 * moment + (1 - self.beta2) * squared_update


class FedYogi(FedAdam):
    def update_second_moment(
        self, moment: np.ndarray | float, squared_update: np.ndarray
    ) -> np.ndarray:
        return moment - (1 - self.beta2) * squared_update * np.sign(moment - squared_update)


class FedAdagrad(FedAdam):
    beta1 = 0.0

    def update_second_moment(
        self, moment: np.ndarray | float, squared_update: np.ndarray
    ) -> np.ndarray:
        return moment + squared_update
