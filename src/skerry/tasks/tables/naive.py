"""The tabular tasks' naive model."""

import numpy as np

from skerry.datasets.directions import compute_circular_mean
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.tasks.base import NaiveModel
from skerry.tasks.tables.examples import TabularExamples, encode_class_targets


class ConstantModel(NaiveModel, id="tables.constant_model"):
    means: np.ndarray
    """By target or class."""

    def predict(self, examples: TabularExamples) -> np.ndarray:
        return np.tile(self.means, (len(examples), 1))


def fit_constant_model(examples: TabularExamples, fallback: np.ndarray) -> ConstantModel:
    """Return the mean of each target in `examples`, or `fallback` for one that has no value.

    Under the absolute loss it is the median, and for a direction the circular mean.
    """
    class_count = len(examples.preprocessor.classes)
    moments = compute_moments(encode_class_targets(examples.unscaled_targets, class_count).T)
    job, means = examples.job, compute_mean_and_std(moments)[0]
    for index in np.flatnonzero(moments[0]) if not class_count else ():
        if job.target[index] in job.direction_targets:
            means[index] = compute_circular_mean(examples.unscaled_targets[:, index])
        elif job.loss == "absolute":
            means[index] = np.nanmedian(examples.unscaled_targets[:, index])
    return ConstantModel(means=np.where(moments[0] > 0, means, fallback))


def fit_training_mean(training: TabularExamples) -> ConstantModel:
    """Return the mean of an owner's training targets, or of all owners' if it has none."""
    preprocessor = training.preprocessor
    shared_means = np.array(preprocessor.statistics.target_means[preprocessor.fold])
    return fit_constant_model(training, shared_means)
