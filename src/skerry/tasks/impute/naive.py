"""The imputation task's naive model."""

import numpy as np

from skerry.tasks.base import NaiveModel
from skerry.tasks.impute.examples import ImputationExamples


class LinearInterpolation(NaiveModel, id="impute.linear_interpolation"):
    def predict(self, examples: ImputationExamples) -> np.ndarray:
        return examples.cells.interpolated
