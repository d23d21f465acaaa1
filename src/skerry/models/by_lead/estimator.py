"""A ridge forecast from the history, which the job's model corrects for each lead.

A lead with no NWP gets a correction from its other inputs or, without those, none.
"""

from copy import replace
from functools import partial
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.example_schema import ExampleSchema, Feature
from skerry.datasets.examples import CALENDAR_SOURCE, Examples, SplitName
from skerry.datasets.moments import compute_mean_and_std, compute_moments
from skerry.federation import Federation, InProcessFederation, OwnerContext, create_rng, step
from skerry.models import create_estimator
from skerry.models.base import Estimator, FittedModel
from skerry.models.by_lead import rows, smoothing
from skerry.models.by_lead.rows import LeadExamples, LeadView, OriginBatch, RowScaling
from skerry.models.by_lead.site_trees import SiteTrees
from skerry.models.linear import LinearEstimator, LinearModel
from skerry.models.schema_encoding import decode_schema, encode_schema
from skerry.models.trees.records import BoostedTreesModel
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays, JsonObject

_MIN_ROW_COUNT = 20
_MAX_ROWS_PER_SITE, _MAX_ROW_COUNT = 25_000, 400_000
_TREE_DEFAULTS = {"tree_columns": 0.3, "tree_l2": 50}


class Correction(Record, id="by_lead.correction"):
    """A model of the history forecast's residuals."""

    view: LeadView
    """Without `history_weights`, which all corrections share."""
    model: FittedModel
    is_personal: bool = False
    """Whether `model` differs from the shared one."""
    site_trees: BoostedTreesModel | None = None


class LeadModel(FittedModel, id="by_lead.model"):
    history: LinearModel
    corrections: dict[str, Correction]
    """By `nwp` and `covariates`, for those that had enough training rows."""
    smoothing_weights: np.ndarray | None = None
    """By target."""


class LeadEstimator(Estimator[LeadModel]):
    def __init__(self, job: Job, shape: ExampleSchema) -> None:
        super().__init__(job, shape)
        assert shape.lead_inputs
        self._lead_schema = shape.lead_inputs
        self._names = ["nwp"] * bool(job.nwp_variables)
        self._names += ["covariates"] * bool(
            job.future_covariates or job.holidays or not job.nwp_variables
        )
        defaults = {name: v for name, v in _TREE_DEFAULTS.items() if getattr(job, name) is None}
        self._inner_job = job.replace(**defaults)
        self._estimators: dict[str, Estimator[Any]] = {}

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: LeadModel | None = None
    ) -> LeadModel:
        ridge = LinearEstimator(self.job, self.shape)
        fit_history = partial(ridge.fit, federation, examples, scored.history if scored else None)
        history = federation.run_once("history", fit_history)
        # A mean change in degrees is meaningless, so a direction persists.
        is_direction = np.isin(self.job.target, self.job.directions).repeat(self.shape.leads)
        history = replace(history, weights=history.weights * ~is_direction)
        corrections = {}
        # The job's own model is last, as personalization needs what it leaves at the owners.
        for name in reversed(self._names):
            if scored and name not in scored.corrections:
                continue
            fit = partial(self._fit_correction, federation, examples, name, history, scored)
            if correction := federation.run_once(name, fit):
                corrections[name] = correction
        models = [history, *(correction.model for correction in corrections.values())]
        model = LeadModel(
            history=history,
            corrections=corrections,
            parameter_count=sum(model.parameter_count for model in models),
            shared_parameter_count=sum(model.count_shared_parameters() for model in models),
            loss_curve=models[-1].loss_curve,
            is_naive=models[-1].is_naive,
            smoothing_weights=scored.smoothing_weights if scored else None,
        )
        # Smoothing would spread the effect of a planned event to the step before it.
        job = self.job
        if scored or not job.nwp_variables or job.future_covariates or job.direction_targets:
            return model
        args = {"model": model, "schema": encode_schema(self.shape)}
        sums = federation.sum(compute_smoothing_sums, args)["sums"]
        return replace(model, smoothing_weights=smoothing.solve_smoothing_weights(sums))

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: LeadModel,
        scored: LeadModel | None = None,
    ) -> LeadModel | None:
        name = self._names[0]
        if not (correction := shared.corrections.get(name)):
            return None
        previous = scored.corrections[name] if scored else None
        estimator = self._get_estimator(name, correction.view)
        examples = replace(examples, view=_attach_history(correction.view, shared.history))
        if not previous or previous.is_personal:
            scored_model = previous.model if previous else None
            if model := estimator.personalize(owner, examples, correction.model, scored_model):
                correction = replace(correction, model=model, is_personal=True)
        if previous.site_trees if previous else self._needs_site_trees(correction.view):
            scored_trees = previous.site_trees if previous else None
            trees = self._fit_site_trees(owner, examples, estimator, correction, scored_trees)
            correction = replace(correction, site_trees=trees)
        rows.evict_rows(owner)
        if not (correction.is_personal or correction.site_trees):
            return None
        corrections = shared.corrections | {name: correction}
        return replace(shared, corrections=corrections, is_naive=correction.model.is_naive)

    def predict(self, model: LeadModel, examples: Examples) -> np.ndarray:
        outputs = np.empty((len(examples), self.shape.outputs), np.float32)
        for index in examples.iterate_batches(rows.compute_batch_size(self.shape.leads)):
            batch = OriginBatch(examples, index, model.history.weights)
            predicted = batch.history_forecasts.copy()
            is_pending = np.ones(predicted.shape[:2], bool)
            for name in self._names:
                if not (correction := model.corrections.get(name)):
                    continue
                view = correction.view
                if (mask := is_pending & view.get_row_mask(batch.lead_inputs)).any():
                    selected = view.create_examples(batch.build_rows(view, mask, None), examples)
                    predicted[mask] += self._predict_correction(name, correction, selected)
                    is_pending &= ~mask
            outputs[index] = predicted.swapaxes(1, 2).reshape(len(predicted), -1)
        weights = model.smoothing_weights
        return outputs if weights is None else smoothing.smooth_outputs(outputs, weights)

    def _needs_site_trees(self, view: LeadView) -> bool:
        job = self.job
        is_additive = job.loss == "squared" and not job.direction_targets
        return is_additive and "trees" in job.model_names and not view.has_site_codes

    def _fit_correction(
        self,
        federation: Federation,
        examples: ExamplesRef,
        name: str,
        history: LinearModel,
        scored: LeadModel | None,
    ) -> Correction | None:
        previous = scored.corrections[name] if scored else None
        view = (
            _attach_history(previous.view, history)
            if previous
            else self._fit_view(federation, examples, name, history)
        )
        if view is None:
            return None
        model = self._get_estimator(name, view).fit(
            federation, replace(examples, view=view), previous.model if previous else None
        )
        return Correction(view=replace(view, history_weights=np.zeros((0, 0))), model=model)

    def _fit_view(
        self, federation: Federation, examples: ExamplesRef, name: str, history: LinearModel
    ) -> LeadView | None:
        """Return the view with its sample size and scaling, or None if it has too few rows."""
        features, needs_nwp = self._lead_schema.features, name == "nwp"
        lead_columns = [i for i, item in enumerate(features) if needs_nwp or not item.is_nwp]
        counts = federation.sum(count_origins, {"examples": examples})
        max_row_count = min(_MAX_ROWS_PER_SITE * int(counts["sites"]), _MAX_ROW_COUNT)
        view = LeadView(
            history_weights=history.weights,
            lead_count=self.shape.leads,
            needs_nwp=needs_nwp,
            origin_columns=np.array(self._lead_schema.origin_columns, np.int64),
            lead_columns=np.array(lead_columns, np.int64),
            has_site_codes=isinstance(federation, InProcessFederation)
            and len(federation.owners) == 1,
            sample_fraction=min(1, max_row_count / (int(counts["origins"]) * self.shape.leads)),
        )
        args = {"examples": replace(examples, view=view)}
        moments = federation.sum(compute_row_moments, args)["moments"]
        if (row_count := moments[0, 0]) < _MIN_ROW_COUNT:
            return None
        means, stds = compute_mean_and_std(moments)
        is_primary = [
            False,
            *[True] * 2 * len(self.job.target),
            *[False] * len(view.origin_columns),
        ]
        is_primary += [features[column].is_primary for column in lead_columns]
        interacting = np.flatnonzero([features[column].is_interacting for column in lead_columns])
        rng = create_rng(self.job.seed, "kernel")
        scaling = RowScaling(
            means=means.astype(np.float32),
            scales=(1 / np.where(stds > 1e-6 * abs(means), stds, np.inf)).astype(np.float32),
            fill_values=np.where(moments[0] > row_count - 0.5, means, np.nan).astype(np.float32),
            primary_columns=np.flatnonzero(is_primary),
            kernel_columns=len(means) - len(lead_columns) + interacting,
            kernel_weights=rows.sample_kernel_weights(len(interacting), rng),
        )
        return replace(view, scaling=scaling)

    def _get_estimator(self, name: str, view: LeadView) -> Estimator[Any]:
        if name not in self._estimators:
            job = self._inner_job
            if job.method == "ensemble":  # An owner's job, of which this is one member.
                job = job.replace(method=Job.model_fields["method"].default)
            if name != self._names[0]:  # A fallback is seldom used, so it is cheap.
                job = job.replace(model="linear", method=Job.model_fields["method"].default)
            self._estimators[name] = create_estimator(job, self._build_row_schema(view))
        return self._estimators[name]

    def _build_row_schema(self, view: LeadView) -> ExampleSchema:
        assert view.scaling
        lead_features = (self._lead_schema.features[column] for column in view.lead_columns)
        features = (
            Feature("lead", source=CALENDAR_SOURCE),
            *(
                Feature(f"{target}: {label}", source=target)
                for label in ("history forecast", "history forecast level")
                for target in self.job.target
            ),
            *(self.shape.features[column] for column in view.origin_columns),
            *(Feature(feature.name, source=feature.source) for feature in lead_features),
            *[rows.SITE_FEATURE] * view.has_site_codes,
        )
        return ExampleSchema(
            view.scaling.input_count, len(self.job.target), features, is_by_lead=True
        )

    def _fit_site_trees(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        estimator: Estimator[Any],
        correction: Correction,
        scored: BoostedTreesModel | None,
    ) -> BoostedTreesModel | None:
        outputs: dict[SplitName, tuple[LeadExamples, np.ndarray]] = {}
        for split in (examples.split, "valid"):
            selected = get_examples(owner, examples.with_split(split))
            assert isinstance(selected, LeadExamples)
            if len(selected) < _MIN_ROW_COUNT:
                return None
            outputs[split] = selected, estimator.predict(correction.model, selected)
        site_trees = SiteTrees(self._inner_job, estimator.shape)
        return site_trees.fit(owner, examples.split, outputs, scored)

    def _predict_correction(
        self, name: str, correction: Correction, examples: LeadExamples
    ) -> np.ndarray:
        estimator = self._get_estimator(name, correction.view)
        outputs = estimator.predict(correction.model, examples)
        if not correction.site_trees:
            return outputs
        site_trees = SiteTrees(self._inner_job, estimator.shape)
        return outputs + site_trees.predict(correction.site_trees, examples, outputs)


def _attach_history(view: LeadView, history: LinearModel) -> LeadView:
    return replace(view, history_weights=history.weights)


@step(id="by_lead.count_origins", discloses="its number of rows and sites")
def count_origins(owner: OwnerContext, examples: ExamplesRef) -> dict[str, int]:
    selected = get_examples(owner, examples)
    return {"origins": len(selected), "sites": selected.count_sites()}


@step(id="by_lead.compute_smoothing_sums", discloses="validation errors")
def compute_smoothing_sums(owner: OwnerContext, model: LeadModel, schema: JsonObject) -> Arrays:
    estimator = LeadEstimator(owner.data.job, decode_schema(schema))
    validation = get_examples(owner, "valid")
    outputs, targets = estimator.predict(model, validation), validation.get_targets()
    return {"sums": smoothing.compute_smoothing_sums(outputs, targets, estimator.shape.leads)}


@step(id="by_lead.compute_row_moments", discloses="column statistics")
def compute_row_moments(owner: OwnerContext, examples: ExamplesRef) -> Arrays:
    selected = get_examples(owner, examples)
    assert isinstance(selected, LeadExamples)
    features = selected.rows.features
    moments = np.zeros((3, features.shape[1]))
    for batch in selected.iterate_batches():
        moments += compute_moments(features[batch].T)
    return {"moments": moments}
