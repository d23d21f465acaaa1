"""A multilayer perceptron."""

from torch import nn

from skerry.models.networks.base import Network

HIDDEN_WIDTH = 128


class Mlp(Network):
    name = "mlp"

    def build(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(self.shape.inputs, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, self.shape.outputs),
        )
