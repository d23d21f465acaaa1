"""A preprocessor and the model that was fitted on its examples, and predicting with the two."""

from copy import replace
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.datasets.base import Preprocessor
from skerry.datasets.examples import Examples, ExampleSplits
from skerry.evaluation.calibration import NO_CALIBRATION, Calibration
from skerry.inference.personal_inputs import NO_PERSONAL_INPUTS, PersonalInputs
from skerry.models import create_estimator
from skerry.models.base import Estimator, FittedModel
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays
from skerry.tasks import create_task
from skerry.tasks.base import AnyOwnerDataset


class FittedPipeline(Record, id="inference.fitted_pipeline"):
    preprocessor: Preprocessor
    model: FittedModel
    calibration: Calibration = NO_CALIBRATION
    personal_inputs: PersonalInputs = NO_PERSONAL_INPUTS

    def build_estimator(self, job: Job) -> Estimator[Any]:
        return build_estimator(self.personal_inputs.extend_job(job), self.preprocessor)

    def build_examples(
        self, dataset: AnyOwnerDataset, *, validating: bool = False
    ) -> ExampleSplits:
        extended = self.personal_inputs.extend_dataset(dataset)
        return extended.build_examples(self.preprocessor, validating=validating)

    def predict_examples(
        self, job: Job, examples: Examples, estimator: Estimator[Any] | None = None
    ) -> Arrays:
        """Return `predicted`, and the columns of its distribution, in the data's units."""
        predicted = self.predict_unclipped(job, examples, estimator)
        columns = self.predict_distribution_columns(job, examples, predicted)
        if self.model.is_naive:  # It only stands in for the owners' personal models.
            columns = {name: np.full_like(values, np.nan) for name, values in columns.items()}
        return {"predicted": examples.clip_predictions(predicted), **columns}

    def predict_distribution_columns(
        self, job: Job, examples: Examples, predicted: np.ndarray
    ) -> Arrays:
        """Return the intervals around `predicted`, and the job's quantiles and probabilities."""
        if distribution := self.calibration.predict_distribution(examples, predicted):
            return distribution.compute_intervals() | distribution.compute_requested_columns(job)
        names = (*job.quantile_columns, *job.exceedance_columns)
        return {name: np.full_like(predicted, np.nan) for name in names}

    def predict_unclipped(
        self, job: Job, examples: Examples, estimator: Estimator[Any] | None = None
    ) -> np.ndarray:
        """Return the centers of the intervals, in the data's units."""
        outputs = (estimator or self.build_estimator(job)).predict(self.model, examples)
        return examples.unscale_outputs(outputs)

    def predict_test_rows(
        self, job: Job, dataset: AnyOwnerDataset, *, validating: bool = False
    ) -> np.ndarray:
        """Return point predictions for an owner's test rows, or for its validation rows."""
        examples = self.build_examples(dataset, validating=validating)["test"]
        return examples.unscale_predictions(self.build_estimator(job).predict(self.model, examples))

    def strip_training_sums(self) -> FittedPipeline:
        return replace(self, preprocessor=self.preprocessor.strip_training_sums())


def build_estimator(job: Job, preprocessor: Preprocessor) -> Estimator[Any]:
    return create_estimator(job, create_task(job).featurizer.get_example_schema(preprocessor))
