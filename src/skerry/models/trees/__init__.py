"""Boosted trees from summed histograms, which do not depend on how rows are partitioned."""

from typing import Any

import numpy as np

from skerry.config import Job
from skerry.config.boosting import BoostingSettings
from skerry.datasets.example_refs import ExamplesRef
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.evaluation.objectives import create_objective
from skerry.federation import Federation
from skerry.models.base import Estimator
from skerry.models.per_target import PerTargetEstimator
from skerry.models.trees.bins import MAX_BIN_COUNT, encode_bins, fit_bins
from skerry.models.trees.boosting import HistogramBoosting, RoundRobinBoosting
from skerry.models.trees.exact_sums import decode_exact_sum
from skerry.models.trees.export import export_xgboost_json
from skerry.models.trees.forest import (
    add_leaf_values,
    apply_inverse_link,
    concatenate_forests,
    validate_forest,
)
from skerry.models.trees.records import BoostedTreesModel, BoostingSetup, TreeHyperparameters
from skerry.models.trees.steps import compute_target_statistics, reset_boosting_state

_MAX_ROW_COUNT = 100_000_000
"""Beyond this, a row's share of an int32 histogram is too coarse."""
_MAX_CELL_COUNT = 20_000_000
"""A forecast with more rows times outputs is fitted on a sample of its rows."""
_MAX_LEAF_VALUE_COUNT = 20_000_000
"""The approximate limit on a forest's leaf values, unless the job sets `trees`."""
_OVERFLOW_EXPONENT = 127 + 55
"""The float32 exponent from which sums of squares may overflow."""


class BoostedTreesEstimator(Estimator[BoostedTreesModel]):
    @classmethod
    def create_for_schema(cls, job: Job, schema: ExampleSchema) -> Estimator[Any]:
        return PerTargetEstimator(job, schema, cls) if schema.apart else cls(job, schema)

    @classmethod
    def validate_job(cls, job: Job) -> None:
        super().validate_job(job)
        has_network = not {*job.model_names} <= {"linear", "trees"}
        if job.method not in ("fedavg", "round-robin") and not has_network:
            raise SkerryError(
                f"Model {job.model} has no method {job.method}. Trees take round-robin or "
                "ensemble. Leave out --method, or choose a network such as --model mlp."
            )

    @classmethod
    def requires_individual_replies(cls, job: Job) -> bool:
        return job.method == "round-robin"

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: BoostedTreesModel | None = None
    ) -> BoostedTreesModel:
        key = "trees" if scored is None else "trees-refit"
        return federation.run_once(key, lambda: self._fit_forest(federation, examples, scored))

    def predict(self, model: BoostedTreesModel, examples: Examples) -> np.ndarray:
        margin = np.tile(np.asarray(model.base_margin, np.float32), (len(examples), 1))
        if model.forest:
            validate_forest(model.forest, model.bins, margin.shape[1], "this model")
            for batch in examples.iterate_batches(2048):
                codes = encode_bins(examples.get_raw_inputs(batch), model.bins)
                add_leaf_values(model.forest, codes.T.copy(), margin[batch])
        return apply_inverse_link(margin, self.shape.loss)

    def export_files(self, model: BoostedTreesModel) -> dict[str, bytes]:
        return {"xgboost.json": export_xgboost_json(model, self.shape, self.job.loss)}

    def compute_feature_importance(self, model: BoostedTreesModel) -> np.ndarray:
        """Return each feature's fraction of the total gain of all splits."""
        gains = np.zeros(len(self.shape.features))
        if model.forest:
            np.add.at(gains, model.forest.features, model.forest.gains)
        return gains / (gains.sum() or 1)

    def _fit_forest(
        self, federation: Federation, examples: ExamplesRef, scored: BoostedTreesModel | None
    ) -> BoostedTreesModel:
        job = self.job
        setup = federation.run_once(
            "bins", lambda: self._build_setup(federation, examples, is_refit=scored is not None)
        )
        max_tree_count = scored.tree_count if scored else _resolve_max_tree_count(job, setup)
        method = RoundRobinBoosting if job.method == "round-robin" else HistogramBoosting
        state = federation.run_rounds("boosting", method(setup, max_tree_count, job.tree_patience))
        federation.sum(reset_boosting_state, {"setup": None})

        trees = [entry.tree for entry in state.entries[: state.best_tree_count] if entry.tree]
        losses = tuple(entry.loss for entry in state.entries[1:])
        return BoostedTreesModel(
            bins=setup.bins,
            base_margin=setup.base_margin,
            forest=concatenate_forests(trees) if trees else None,
            parameter_count=len(setup.base_margin) + sum(tree.leaf_values.size for tree in trees),
            loss_curve=losses if setup.validation_cell_count else (),
        )

    def _build_setup(
        self, federation: Federation, examples: ExamplesRef, is_refit: bool
    ) -> BoostingSetup:
        schema, objective = self.shape, create_objective(self.job)
        class_count = {"squared": 0, "logistic": 2, "softmax": schema.outputs}[schema.loss]
        output_count = 0 if class_count else schema.outputs
        args = {"examples": examples, "output_count": output_count, "class_count": class_count}
        totals = federation.sum(compute_target_statistics, args)
        row_count, counts = int(totals["row_count"]), totals["counts"]
        if not schema.features:
            raise SkerryError("Trees need at least one column to predict from.")
        if not 0 < row_count <= _MAX_ROW_COUNT:
            raise SkerryError(
                f"Trees take 1 to {_MAX_ROW_COUNT:,} training rows, not {row_count:,}."
            )
        if totals["sums"][:, _OVERFLOW_EXPONENT:].any():
            raise SkerryError(
                "The target has infinite or huge values, which trees cannot learn from. "
                "Remove them, or give the target in larger units."
            )
        if class_count:
            logs = np.log(np.maximum(counts, 0.5))
            base_margin = np.diff(logs) if schema.loss == "logistic" else logs - logs.mean()
        elif examples.residual_base is not None:
            base_margin = np.zeros(output_count)  # The base model has shrunk its intercept.
        elif objective and objective.link != "identity":
            base_margin = np.zeros(output_count)  # It predicts the level.
        else:
            base_margin = decode_exact_sum(totals["sums"]) / np.maximum(counts, 1)

        hyperparameters = _resolve_hyperparameters(self.job, schema, row_count)
        max_bin_count = hyperparameters.max_bin_count
        return BoostingSetup(
            examples=examples,
            hyperparameters=hyperparameters,
            seed=self.job.seed,
            loss=schema.loss,
            objective=objective,
            row_count=row_count,
            validation_cell_count=0 if is_refit else int(totals["validation_cell_count"]),
            base_margin=base_margin.astype(np.float32),
            bins=fit_bins(federation, examples, schema.features, row_count, max_bin_count),
        )


def _resolve_max_tree_count(settings: BoostingSettings, setup: BoostingSetup) -> int:
    stops_early = setup.validation_cell_count and settings.tree_patience
    size_limit = max(1, _MAX_LEAF_VALUE_COUNT // (len(setup.base_margin) << settings.tree_depth))
    return settings.trees or min(size_limit, 1000 if stops_early else 100)


def _resolve_hyperparameters(
    job: Job, schema: ExampleSchema, row_count: int
) -> TreeHyperparameters:
    """Return the job's tree settings, with defaults for `schema` and `row_count` where unset."""
    l2, min_leaf_weight, max_bin_count = 5, 2, MAX_BIN_COUNT
    column_fraction = row_fraction = retained_fraction = 1.0
    if schema.leads > 1 or job.task == "forecast":
        # Windows overlap and lags are correlated, so regularize and subsample more.
        l2, min_leaf_weight, max_bin_count, column_fraction = 200, 50, 32, 0.2
        retained_fraction = min(1, _MAX_CELL_COUNT / (row_count * schema.outputs))
        row_fraction = min(1, 40_000 / (row_count * retained_fraction))
    return TreeHyperparameters(
        depth=job.tree_depth,
        learning_rate=_apply_default(job.tree_lr, 0.05 if job.method == "round-robin" else 0.1),
        l2=_apply_default(job.tree_l2, l2),
        min_leaf_weight=_apply_default(job.tree_min_weight, min_leaf_weight),
        max_bin_count=_apply_default(job.tree_bins, max_bin_count),
        column_fraction=_apply_default(job.tree_columns, column_fraction),
        row_fraction=_apply_default(job.tree_rows, row_fraction),
        retained_fraction=retained_fraction,
    )


def _apply_default[T](value: T | None, default: T) -> T:
    return default if value is None else value
