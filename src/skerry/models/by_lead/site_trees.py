"""An owner's own trees on the residuals of the shared model. They may split on the site."""

import hashlib

import numpy as np

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef
from skerry.datasets.example_schema import ExampleSchema, Feature
from skerry.datasets.examples import ArrayExamples, SplitName
from skerry.federation import OwnerContext
from skerry.models.by_lead.rows import SITE_FEATURE, LeadExamples
from skerry.models.trees import BoostedTreesEstimator
from skerry.models.trees.records import BoostedTreesModel


class SiteTrees:
    def __init__(self, job: Job, schema: ExampleSchema) -> None:
        """`schema` is that of the shared model."""
        features = (
            *schema.features,
            *(Feature(f"shared forecast {index}") for index in range(2 * schema.outputs)),
            SITE_FEATURE,
        )
        self._estimator = BoostedTreesEstimator(
            job.replace(method=Job.model_fields["method"].default),
            ExampleSchema(len(features), schema.outputs, features),
        )

    def fit(
        self,
        owner: OwnerContext,
        split: SplitName,
        shared_outputs: dict[SplitName, tuple[LeadExamples, np.ndarray]],
        scored: BoostedTreesModel | None,
    ) -> BoostedTreesModel | None:
        """Fit on `split` of `shared_outputs`. Return None if no tree lowers the validation loss."""
        data = {name: _build_examples(*pair) for name, pair in shared_outputs.items()}
        # Checkpoints are stored by key, so each set of residuals needs its own.
        digest = hashlib.sha256(data[split].outputs.tobytes()).hexdigest()[:16]
        federation = owner.alone(f"site trees {digest}", data)
        model = self._estimator.fit(federation, ExamplesRef(split=split), scored)
        return model if model.forest else None

    def predict(
        self, model: BoostedTreesModel, examples: LeadExamples, shared_outputs: np.ndarray
    ) -> np.ndarray:
        """Return the corrections to `shared_outputs`."""
        return self._estimator.predict(model, _build_examples(examples, shared_outputs))


def _build_examples(examples: LeadExamples, shared_outputs: np.ndarray) -> ArrayExamples:
    rows = examples.rows
    columns = [
        examples.get_raw_inputs(),
        shared_outputs,
        shared_outputs + rows.offsets / rows.units,
        rows.site_codes[:, None] % SITE_FEATURE.categories,
    ]
    return ArrayExamples(
        np.concatenate(columns, 1, dtype=np.float32), rows.residuals - shared_outputs
    )
