"""A weighted average of several models, with weights fitted on the validation split."""

from collections.abc import Mapping
from copy import replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples, encode_targets
from skerry.evaluation.objectives import create_objective
from skerry.evaluation.stacking import solve_convex_weights
from skerry.federation import Federation, OwnerContext, step
from skerry.models import get_estimator_class
from skerry.models.base import Estimator, FittedModel
from skerry.models.example_cache import evict_derived_value
from skerry.models.generalized_linear import GeneralizedLinearModel
from skerry.models.linear import LinearModel
from skerry.models.per_target import PerTargetEstimator
from skerry.models.schema_encoding import decode_schema, encode_schema
from skerry.storage.serialization import JsonObject

_WEIGHT_REGULARIZATION = 0.002
_LEAD_REGULARIZATION = 0.05
"""Rows by lead are strongly correlated, so validation says less about the weights."""
_WEIGHT_GRID_STEP_COUNT = 8
_HALF_WEIGHT_SAMPLE_SIZE = 30
"""The effective validation sample size at which residual trees keep half their weight."""


class BlendModel(FittedModel, id="blend.model"):
    members: dict[str, FittedModel]
    """By model name."""
    weights: np.ndarray
    """By target and member. All classes of a classifier share one row."""
    personalized_members: tuple[str, ...] = ()
    """The names of the `members` that differ from the shared model's."""


class BlendEstimator(Estimator[BlendModel]):
    """In a forecast, trees fit the linear model's residuals, which takes far fewer trees."""

    def __init__(self, job: Job, shape: ExampleSchema) -> None:
        super().__init__(job, shape)
        names = sorted(job.model_names, key=lambda name: name != "linear")
        self._estimators = {
            name: get_estimator_class(name).create_for_schema(job, shape) for name in names
        }
        self._objective = create_objective(job)
        is_stacked = job.task == "forecast" and "linear" in names and not shape.apart
        is_stacked &= not shape.is_by_lead  # Both are nonlinear there, and their mean is better.
        self._residual_members = {"trees"} & {*names} if is_stacked else set()

    @classmethod
    def create_for_schema(cls, job: Job, schema: ExampleSchema) -> Estimator[Any]:
        if schema.apart and job.task == "forecast" and {*job.model_names} == {"linear", "trees"}:
            return PerTargetEstimator(job, schema, cls)
        return cls(job, schema)

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: BlendModel | None = None
    ) -> BlendModel:
        members: dict[str, FittedModel] = {}
        for name, estimator in self._estimators.items():
            member_examples = self._select_member_examples(name, examples, members)
            scored_member = scored.members[name] if scored else None
            fit_member = partial(estimator.fit, federation, member_examples, scored_member)
            members[name] = federation.run_once(name, fit_member)
        if scored:
            return replace(scored, members=members)
        args = {
            "examples": examples.with_split("valid"),
            "schema": encode_schema(self.shape),
            "members": members,
        }
        if self._objective:
            candidates = _list_weight_candidates(len(members))
            totals = federation.sum(compute_validation_losses, {**args, "candidates": candidates})
            best_weights = candidates[totals["losses"].argmin(0)]
            weights = self._shrink_residual_weights(best_weights, members.get("linear"))
            total_loss = float(totals["losses"].min(0).sum())
        else:
            totals = federation.sum(compute_validation_error_products, args)
            penalty = _LEAD_REGULARIZATION if self.shape.is_by_lead else _WEIGHT_REGULARIZATION
            weights = np.stack([_solve_blend_weights(item, penalty) for item in totals["products"]])
            weights = self._shrink_residual_weights(weights, members.get("linear"))
            total_loss = _compute_blend_loss(totals["products"], weights)
        curve = [loss for member in members.values() for loss in member.loss_curve]
        if cell_count := int(totals["cell_count"]):
            curve.append(total_loss / cell_count)
        return BlendModel(
            members=members,
            weights=weights,
            loss_curve=tuple(curve),
            parameter_count=sum(member.parameter_count for member in members.values()),
        )

    def refit_quickly(
        self, federation: Federation, examples: ExamplesRef, scored: BlendModel
    ) -> BlendModel:
        """Keep the residual members, which take most of the time and correct the least."""
        members = dict(scored.members)
        for name, estimator in self._estimators.items():
            if name not in self._residual_members:
                refit_member = partial(estimator.fit, federation, examples, members[name])
                members[name] = federation.run_once(name, refit_member)
        return replace(scored, members=members)

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: BlendModel,
        scored: BlendModel | None = None,
    ) -> BlendModel | None:
        """Personalize each member, and return their blend if its validation loss is lower."""
        personal_members = {}
        for name, estimator in self._estimators.items():
            if scored and name not in scored.personalized_members:
                continue
            if member := estimator.personalize(
                owner,
                self._select_member_examples(name, examples, shared.members),
                shared.members[name],
                scored.members[name] if scored else None,
            ):
                personal_members[name] = member
        if self._residual_members:
            evict_derived_value(owner)
        if not personal_members:
            return None
        personal = replace(
            shared,
            members=shared.members | personal_members,
            personalized_members=tuple(personal_members),
        )
        if scored:
            return personal
        validation = get_examples(owner, examples.with_split("valid"))
        personal_loss, shared_loss = (self._sum_losses(m, validation) for m in (personal, shared))
        return personal if personal_loss < shared_loss else None

    def predict(self, model: BlendModel, examples: Examples) -> np.ndarray:
        weights = np.repeat(model.weights, self.shape.outputs // len(model.weights), 0)
        predictions = self._predict_members(model.members, examples)
        return np.einsum("mro,om->ro", predictions, weights.astype(np.float32))

    def export_files(self, model: BlendModel) -> dict[str, bytes]:
        """Export the members, except those that only predict residuals."""
        files: dict[str, bytes] = {}
        for name, estimator in self._estimators.items():
            if name not in self._residual_members:
                files |= estimator.export_files(model.members[name])
        return files

    def compute_error_products(
        self, members: Mapping[str, FittedModel], examples: Examples
    ) -> np.ndarray:
        """Return, for each target, the Gram matrix of the `members`' errors on `examples`."""
        schema = self.shape
        errors = np.nan_to_num(
            self._predict_members(members, examples)
            - encode_targets(examples.get_targets(), schema)
        )
        # Classes must share their weights, so that their probabilities sum to 1.
        target_count = schema.outputs // schema.leads if schema.loss == "squared" else 1
        errors = errors.reshape(
            len(members), len(examples), target_count, schema.outputs // target_count
        )
        errors = errors.transpose(2, 0, 1, 3).reshape(target_count, len(members), -1).astype(float)
        return errors @ errors.swapaxes(1, 2)

    def compute_candidate_losses(
        self, members: Mapping[str, FittedModel], examples: Examples, candidates: np.ndarray
    ) -> np.ndarray:
        """Return the objective's summed loss by row of weights in `candidates` and by target."""
        assert self._objective
        margins = self._predict_members(members, examples)
        targets, levels = examples.get_targets(), self._objective.get_levels(examples)
        losses = [
            np.nansum(self._objective.compute_losses(blended, targets, levels), 0, float)
            for blended in (np.tensordot(row, margins, 1) for row in candidates.astype(np.float32))
        ]
        return np.reshape(losses, (len(candidates), -1, self.shape.leads)).sum(2)

    def _sum_losses(self, model: BlendModel, examples: Examples) -> float:
        if self._objective:
            return self.compute_candidate_losses(model.members, examples, model.weights).trace()
        products = self.compute_error_products(model.members, examples)
        return _compute_blend_loss(products, model.weights)

    def _shrink_residual_weights(
        self, weights: np.ndarray, linear_model: FittedModel | None
    ) -> np.ndarray:
        """Move weight from the residual members to `linear_model` if validation is short.

        The same validation rows chose the tree count, so a few of them overstate the trees' gain.
        """
        if isinstance(linear_model, GeneralizedLinearModel):
            linear_model = linear_model.ridge_model
        if not isinstance(linear_model, LinearModel) or linear_model.validation_sample_size is None:
            return weights
        sample_size = linear_model.validation_sample_size[:, None]
        fraction = _HALF_WEIGHT_SAMPLE_SIZE / (_HALF_WEIGHT_SAMPLE_SIZE + sample_size)
        moved = weights * fraction * [name in self._residual_members for name in self._estimators]
        shrunk = weights - moved
        shrunk[:, 0] += moved.sum(1)  # The linear model is the first member.
        return shrunk

    def _select_member_examples(
        self, name: str, examples: ExamplesRef, members: Mapping[str, FittedModel]
    ) -> ExamplesRef:
        if name not in self._residual_members:
            return examples
        linear_model = members["linear"]
        assert isinstance(linear_model, LinearModel | GeneralizedLinearModel)
        return replace(examples, residual_base=linear_model.weights)

    def _predict_members(
        self, members: Mapping[str, FittedModel], examples: Examples
    ) -> np.ndarray:
        predictions = {
            name: estimator.predict(members[name], examples)
            for name, estimator in self._estimators.items()
        }
        for name in self._residual_members:
            predictions[name] = predictions[name] + predictions["linear"]
        return np.stack(list(predictions.values()))


@step(id="blend.compute_validation_error_products", discloses="validation errors")
def compute_validation_error_products(
    owner: OwnerContext,
    examples: ExamplesRef,
    schema: JsonObject,
    members: Mapping[str, FittedModel],
) -> dict[str, ArrayLike]:
    estimator = BlendEstimator(owner.data.job, decode_schema(schema))
    validation = get_examples(owner, examples)
    cell_count = np.count_nonzero(
        ~np.isnan(encode_targets(validation.get_targets(), estimator.shape))
    )
    return {
        "products": estimator.compute_error_products(members, validation),
        "cell_count": cell_count,
    }


@step(id="blend.compute_validation_losses", discloses="validation errors")
def compute_validation_losses(
    owner: OwnerContext,
    examples: ExamplesRef,
    schema: JsonObject,
    members: Mapping[str, FittedModel],
    candidates: np.ndarray,
) -> dict[str, ArrayLike]:
    estimator = BlendEstimator(owner.data.job, decode_schema(schema))
    validation = get_examples(owner, examples)
    return {
        "losses": estimator.compute_candidate_losses(members, validation, candidates),
        "cell_count": np.count_nonzero(~np.isnan(validation.get_targets())),
    }


def _list_weight_candidates(member_count: int) -> np.ndarray:
    """Return a grid of convex weights. The most even come first, so that they win a tie."""
    draws = combinations_with_replacement(range(member_count), _WEIGHT_GRID_STEP_COUNT)
    counts = sorted((np.bincount(draw, minlength=member_count) for draw in draws), key=np.var)
    return np.array(counts) / _WEIGHT_GRID_STEP_COUNT


def _compute_blend_loss(products: np.ndarray, weights: np.ndarray) -> float:
    return float(np.einsum("tm,tmn,tn->", weights, products, weights))


def _solve_blend_weights(
    products: np.ndarray, penalty: float = _WEIGHT_REGULARIZATION
) -> np.ndarray:
    """Return the convex weights with the least error. A small ridge term evens out near ties."""
    ridge = penalty * products.diagonal().min() + 1e-12
    return solve_convex_weights(products + ridge * np.eye(len(products)))
