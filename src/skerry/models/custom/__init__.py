"""The estimator for a model whose code is embedded in the job."""

import numpy as np

from skerry.config import Job
from skerry.config.custom_model import REQUIREMENTS_FILENAME
from skerry.datasets.example_refs import ExamplesRef
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError, format_list
from skerry.federation import Federation
from skerry.guest.exchange import UnscaledScope
from skerry.models.base import Estimator
from skerry.models.custom.records import CustomModel, ModelSignature
from skerry.models.custom.runner import get_model_runner, is_sandboxed
from skerry.models.custom.steps import predict_examples
from skerry.models.custom.trainer import CustomModelTrainer
from skerry.sandbox import requirements, runtimes

_SUPPORTED_METHODS = ("fedavg", "custom", "round-robin", "ensemble")
_DEFAULT_SETTINGS = {
    "rounds": 50,
    "local_epochs": 1,
    "batch_size": 64,
    "lr": 0.002,
    "weight_decay": 0,
}
_DEFAULT_PATIENCE = 10
_BUILT_IN_ONLY_SETTINGS = (
    *("averaging", "tolerance", "finetune", "pull", "server_lr", "bad_owners", "participation"),
    *("private", "frozen", "start_from", "bits", "device", "mixed_precision", "cluster"),
)


class CustomEstimator(Estimator[CustomModel]):
    @classmethod
    def validate_job(cls, job: Job) -> None:
        if len(job.model_names) > 1:
            raise SkerryError("Your own model cannot be blended with others. Name only that one.")
        if job.method not in _SUPPORTED_METHODS:
            raise SkerryError(
                f"Your own model takes the methods {format_list(_SUPPORTED_METHODS)}."
            )
        if unsupported := [
            name
            for name in _BUILT_IN_ONLY_SETTINGS
            if getattr(job, name) != Job.model_fields[name].default
        ]:
            raise SkerryError(
                f"Only built-in models take {format_list(unsupported)}. Leave that out."
            )
        if job.privacy and (job.privacy, job.method) != ("owner", "fedavg"):
            raise SkerryError(
                "Your own model can have privacy only for owners, with fedavg: clipping each "
                "example, or any other method, would mean trusting its code."
            )
        requirements.parse_requirements(job.code.get(REQUIREMENTS_FILENAME, ""))
        if is_sandboxed(job):
            runtimes.require_sandbox_support()
        if job.image_digest:
            runtimes.find_executable("umoci", "umoci")

    @classmethod
    def requires_individual_replies(cls, job: Job) -> bool:
        return job.method != "fedavg"

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: CustomModel | None = None
    ) -> CustomModel:
        runner, job = get_model_runner(self.job), self.job.apply_defaults(_DEFAULT_SETTINGS)
        capabilities = runner.capabilities
        # A single owner aggregates nothing, so the method does not matter.
        if len(federation.owners) > 1 and job.method not in capabilities.methods:
            raise SkerryError(
                f"This model takes only the methods {format_list(capabilities.methods)}."
            )
        if not job.patience and "stop" not in capabilities.hooks:
            job = job.replace(patience=_DEFAULT_PATIENCE)
        warm_start = scored
        if capabilities.once and job.method != "round-robin":
            job, warm_start = job.replace(rounds=1), None
        elif scored:
            job = job.replace(rounds=max(1, scored.best_round // 4), warmup=0)
        signature = self._build_signature(self._is_unscaled(capabilities.unscaled))
        trainer = CustomModelTrainer(
            job, runner, signature, examples, scored is not None, warm_start
        )
        state = federation.run_rounds("own", trainer)
        losses = tuple(summary.loss for summary in state.history if summary.loss is not None)
        return CustomModel(
            weights=state.best_weights,
            best_round=state.best_round,
            settings=state.history[state.best_round - 1].settings,
            revision=capabilities.revision,
            is_unscaled=signature.is_unscaled,
            parameter_count=sum(values.size for values in state.best_weights.values()),
            loss_curve=scored.loss_curve if scored else losses,
        )

    def predict(self, model: CustomModel, examples: Examples) -> np.ndarray:
        signature = self._build_signature(model.is_unscaled)
        return predict_examples(self.job, signature, model.weights, examples)

    def _is_unscaled(self, scope: UnscaledScope) -> bool:
        """Return whether a model of `scope` trains on `Examples.unscaled` in this task."""
        shape = self.shape
        if self.job.privacy:  # Its rows must be clipped to the declared bounds.
            return False
        if shape.window:
            return scope == "always" and not shape.window.fills
        # Without `units`, regression outputs are corrections to an interpolation.
        return scope != "never" and (bool(shape.units) or shape.loss != "squared")

    def _build_signature(self, is_unscaled: bool) -> ModelSignature:
        return ModelSignature(
            input_count=self.shape.inputs,
            output_count=self.shape.outputs,
            loss=self.shape.loss,
            seed=self.job.seed % 2**31,
            is_unscaled=is_unscaled,
        )
