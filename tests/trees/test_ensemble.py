import numpy as np
import pytest
from trees.tables import TARGET_TYPES, create_federation, create_tree_estimator, make_table

from skerry.config import Job
from skerry.datasets.example_refs import REFIT_EXAMPLES, TRAINING_EXAMPLES
from skerry.datasets.examples import ArrayExamples
from skerry.models import create_estimator
from skerry.storage.serialization import pack_state, unpack_state


@pytest.mark.parametrize("target_type", TARGET_TYPES)
def test_the_ensemble_averages_local_models_by_row_count(target_type):
    x, y, schema = make_table(target_type, 900)
    order = np.argsort(y[:, 0])  # So that each owner lacks a class.
    partitions, examples = [order[:200], order[200:]], ArrayExamples(x, y)
    ensemble = create_estimator(Job.of(model="trees", method="ensemble", trees=8), schema)
    federation = create_federation(x, y, [*partitions, []])
    local_estimator = create_tree_estimator(schema, trees=8)
    local_federations = [create_federation(x, y, [indices]) for indices in partitions]

    model, local_models = None, [None, None]
    for training in TRAINING_EXAMPLES, REFIT_EXAMPLES:
        model = ensemble.fit(federation, training, model)
        local_models = [
            local_estimator.fit(local, training, scored)
            for local, scored in zip(local_federations, local_models, strict=True)
        ]
        row_counts = [len(local.members["0"].data[training.split]) for local in local_federations]
        predictions = [local_estimator.predict(member, examples) for member in local_models]
        restored = unpack_state(pack_state({"model": model}))["model"]
        expected = np.average(predictions, 0, row_counts)
        np.testing.assert_allclose(ensemble.predict(restored, examples), expected, 0, 1e-6)
