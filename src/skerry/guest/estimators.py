"""Adapters for estimators with the scikit-learn API, including XGBoost's.

A single-output estimator is cloned for each output, so a model may be a list of estimators.
"""

import inspect
import warnings
from typing import Any

import numpy as np
from scipy.special import expit, softmax
from sklearn import linear_model, neural_network
from sklearn.base import clone, is_classifier
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from skerry.errors import SkerryError
from skerry.guest import FederatedOptions, estimator_inspection
from skerry.guest.adapters import ModelAdapter
from skerry.guest.exchange import ModelCall
from skerry.guest.frames import FrameEncoder, iter_encodings
from skerry.storage.serialization import Arrays

_INCREMENTAL_ESTIMATORS = (
    linear_model.SGDRegressor,
    linear_model.SGDClassifier,
    neural_network.MLPRegressor,
    neural_network.MLPClassifier,
)
_BATCH_LINEAR_ESTIMATORS = (
    linear_model.LinearRegression,
    linear_model.Ridge,
    linear_model.ElasticNet,
    linear_model.LogisticRegression,
)
_DEFAULT_TREES_PER_OWNER = 5


def create_sklearn_adapter(user_model: Any) -> ModelAdapter:
    estimator = user_model() if inspect.isclass(user_model) else user_model
    # Averaged SGD has extra state, and cross-validation selects different settings per owner.
    is_not_averageable = bool(getattr(estimator, "average", False)) or hasattr(estimator, "cv")
    # Averaged weights need the scaled inputs that all owners share.
    options = getattr(user_model, "__skerry__", FederatedOptions())
    is_not_averageable |= options.scaled is False or (
        options.scaled is None and estimator_inspection.needs_target_levels(estimator)
    )
    adapter_class = (
        WeightAveragingAdapter
        if isinstance(estimator, _INCREMENTAL_ESTIMATORS + _BATCH_LINEAR_ESTIMATORS)
        and not is_not_averageable
        else SerializedEstimatorAdapter
    )
    return adapter_class(user_model, estimator)


class SklearnAdapter(ModelAdapter):
    def __init__(self, user_model: Any, estimator: Any) -> None:
        super().__init__(user_model)
        self.estimator = estimator

    def clone_estimators(self, call: ModelCall, template: Any = None) -> list[Any]:
        """Return seeded clones of `template`, by default the user's estimator."""
        template = self.estimator if template is None else template
        if is_classifier(self.estimator) == (call["loss"] == "squared"):
            expected_type = "regressor" if call["loss"] == "squared" else "classifier"
            raise SkerryError(f"This job needs a {expected_type}, which {self.estimator!r} is not.")
        is_multi_output = (
            call["loss"] != "squared" or get_tags(self.estimator).target_tags.multi_output
        )
        estimators = [clone(template) for _ in range(1 if is_multi_output else call["outputs"])]
        for estimator in estimators:
            seed_parameters = [
                k for k, v in estimator.get_params().items() if "random_state" in k and v is None
            ]
            estimator.set_params(**dict.fromkeys(seed_parameters, call["seed"]))
        return estimators

    def train_model(self, model: Any, x: Any, y: np.ndarray, call: ModelCall) -> None:
        estimators = _to_list(model)
        for estimator, columns in zip(estimators, np.split(y, len(estimators), 1), strict=True):
            observed_mask = ~np.isnan(columns).any(1)
            if not observed_mask.any():
                raise SkerryError("No training row has every output observed. Shorten horizon.")
            target = columns[observed_mask] if columns.shape[1] > 1 else columns[observed_mask, 0]
            self.fit(
                estimator,
                x[np.flatnonzero(observed_mask)],
                target.astype(int) if is_classifier(estimator) else target,
                call,
            )

    def fit(
        self, estimator: Any, x: Any, y: np.ndarray, call: ModelCall, **fit_arguments: Any
    ) -> None:
        missing_classes = (
            np.setdiff1d(_get_class_labels(call), y) if is_classifier(estimator) else np.empty(0)
        )
        if len(missing_classes) and has_fit_parameter(estimator, "sample_weight"):
            # Rows with negligible weight give every owner's model the same classes.
            fit_arguments["sample_weight"] = np.r_[
                np.ones(len(y)), np.full(len(missing_classes), 1e-6)
            ]
            if isinstance(x, np.ndarray):
                x = np.r_[x, np.zeros((len(missing_classes), x.shape[1]), x.dtype)]
            else:  # A row of zeros may be outside the domain of unscaled columns.
                x = x[np.r_[np.arange(len(x)), np.zeros(len(missing_classes), int)]]
            y = np.r_[y, missing_classes]
        estimator.fit(x, y, **fit_arguments)

    def predict(self, model: Any, x: np.ndarray, call: ModelCall) -> np.ndarray:
        if call["loss"] == "squared":
            return np.column_stack([estimator.predict(x) for estimator in _to_list(model)])
        probabilities = np.zeros((len(x), len(_get_class_labels(call))))
        probabilities[:, model.classes_] = _predict_probabilities(model, x)
        return probabilities[:, 1] if call["loss"] == "logistic" else probabilities


class WeightAveragingAdapter(SklearnAdapter):
    """The adapter for linear models and MLPs, whose weights can be averaged across owners."""

    def __init__(self, user_model: Any, estimator: Any) -> None:
        super().__init__(user_model, estimator)
        self.is_single_round = not hasattr(estimator, "partial_fit")
        if self.is_single_round and hasattr(estimator, "hidden_layer_sizes"):
            raise SkerryError("A perceptron trains in rounds only with solver adam or sgd.")

    def get_supported_methods(self) -> list[str]:
        return ["fedavg", "ensemble"] if self.is_single_round else super().get_supported_methods()

    def build_model(self, call: ModelCall) -> Any:
        """Build the estimators and fit them on zeros, as weights exist only after a first fit."""
        estimators, classes = self.clone_estimators(call), _get_class_labels(call)
        x = np.zeros((len(classes), call["inputs"]), np.float32)
        is_multi_output = call["outputs"] > len(estimators)
        y = np.zeros((len(x), call["outputs"]) if is_multi_output else len(x), np.float32)
        with warnings.catch_warnings(action="ignore"):
            for estimator in estimators:
                self.fit(estimator, x, classes if is_classifier(estimator) else y, call)
        return _unwrap_singleton(estimators)

    def fit(
        self, estimator: Any, x: np.ndarray, y: np.ndarray, call: ModelCall, **fit_arguments: Any
    ) -> None:
        if self.is_single_round:
            return super().fit(estimator, x, y, call)
        fit_arguments = {"classes": _get_class_labels(call)} if is_classifier(estimator) else {}
        for _ in range(call.get("settings", {}).get("local_epochs") or 1):
            estimator.partial_fit(x, y, **fit_arguments)

    def get_state(self, model: Any) -> Arrays:
        state: Arrays = {}
        for i, estimator in enumerate(_to_list(model)):
            has_layers = hasattr(estimator, "coefs_")
            parameters = (
                [*estimator.coefs_, *estimator.intercepts_]
                if has_layers
                else [estimator.coef_, estimator.intercept_]
            )
            state |= {f"{i}.{j}": np.asarray(v, np.float32) for j, v in enumerate(parameters)}
        return state

    def set_state(self, model: Any, state: Arrays) -> None:
        for i, estimator in enumerate(_to_list(model)):
            if hasattr(estimator, "coefs_"):
                for j, weights in enumerate([*estimator.coefs_, *estimator.intercepts_]):
                    weights[...] = state[f"{i}.{j}"]
            else:
                estimator.coef_, estimator.intercept_ = state[f"{i}.0"], state[f"{i}.1"]


class SerializedEstimatorAdapter(SklearnAdapter):
    """The adapter for other estimators, serialized with skops. XGBoost can resume training.

    A model of unscaled rows is a dict of its `estimators` and, as JSON, their `encoder`.
    """

    def __init__(self, user_model: Any, estimator: Any) -> None:
        super().__init__(user_model, estimator)
        self.is_single_round = True
        self._is_xgboost = hasattr(estimator, "get_booster")
        options = self.options
        # These functions are written for a bare estimator and scaled arrays.
        hooks = options.set_state, options.train, options.predict, options.evaluate
        if options.scaled is None and not any(hooks):
            self.unscaled_scope = estimator_inspection.infer_unscaled_scope(estimator)
        elif options.scaled is False and not any(hooks):
            self.unscaled_scope = "always"

    def get_supported_methods(self) -> list[str]:
        if self.options.aggregate:
            raise SkerryError("To aggregate this estimator, give get_state and set_state too.")
        return ["ensemble", *["round-robin"] * self._is_xgboost]

    def build_model(self, call: ModelCall) -> Any:
        estimators = _unwrap_singleton(self.clone_estimators(call))
        if not self.options.set_state:
            _reject_unserializable_functions(self.estimator)
        return {"estimators": None, "encoder": None} if call.get("unscaled") else estimators

    def train_model(self, model: Any, x: Any, y: np.ndarray, call: ModelCall) -> None:
        if not call.get("unscaled"):
            return super().train_model(model, x, y, call)
        y = y.astype(np.float64)
        if model["encoder"]:  # A later turn of round-robin
            frame = FrameEncoder.model_validate_json(model["encoder"]).encode_rows(x)
            return super().train_model(model["estimators"], frame, y, call)
        errors = []
        unscale_all = self.options.scaled is False
        for template, encoder in iter_encodings(self.estimator, call["columns"], x, unscale_all):
            _allow_unknown_categories(template)
            estimators = _unwrap_singleton(self.clone_estimators(call, template))
            try:
                super().train_model(estimators, encoder.encode_rows(x), y, call)
                super().predict(estimators, encoder.encode_rows(x[:2]), call)
            except Exception as error:
                errors.append(error)
            else:
                return model.update(estimators=estimators, encoder=encoder.model_dump_json())
        errors[0].add_note("The estimator received a Polars frame and the target in its own units.")
        raise errors[0]

    def predict(self, model: Any, x: np.ndarray, call: ModelCall) -> np.ndarray:
        if not call.get("unscaled"):
            return super().predict(model, x, call)
        frame = FrameEncoder.model_validate_json(model["encoder"]).encode_rows(x)
        return super().predict(model["estimators"], frame, call)

    def fit(
        self, estimator: Any, x: np.ndarray, y: np.ndarray, call: ModelCall, **fit_arguments: Any
    ) -> None:
        if call["settings"]["method"] == "round-robin":
            estimator.set_params(
                n_estimators=call["settings"]["local_steps"] or _DEFAULT_TREES_PER_OWNER
            )
            if estimator.__sklearn_is_fitted__():
                fit_arguments = {"xgb_model": estimator.get_booster()}
        super().fit(estimator, x, y, call, **fit_arguments)

    def get_state(self, model: Any) -> Arrays:
        from skops.io import dumps

        return {"model": np.frombuffer(dumps(model, compression=8), np.uint8)}

    def restore_model(self, call: ModelCall, state: Arrays, *, for_training: bool = False) -> Any:
        if for_training and (self.options.train or call["settings"]["method"] == "round-robin"):
            return _deserialize_estimator(state["model"].tobytes())
        return (
            self.build_model(call)
            if for_training
            else self.load_cached_model(state["model"].tobytes(), _deserialize_estimator)
        )


def _allow_unknown_categories(estimator: Any) -> None:
    """Let encoders accept new categories, as each owner's model predicts for the other owners."""
    for component in estimator_inspection.list_components(estimator):
        if isinstance(component, OneHotEncoder) and component.handle_unknown == "error":
            component.set_params(handle_unknown="ignore")
        elif isinstance(component, OrdinalEncoder) and component.handle_unknown == "error":
            component.set_params(handle_unknown="use_encoded_value", unknown_value=-1)


def _reject_unserializable_functions(estimator: Any) -> None:
    for name, value in estimator.get_params().items():
        if inspect.isfunction(value) and "<" in value.__qualname__:
            raise SkerryError(
                f"The estimator's parameter {name} is a lambda or a nested function, which cannot "
                "be saved with the model. Define it with def at the top level of a file."
            )


def _deserialize_estimator(data: bytes) -> Any:
    from skops.io import get_untrusted_types, loads

    # These bytes are read only in a sandbox, or where their user asked for no sandbox.
    return loads(data, trusted=get_untrusted_types(data=data))


def _get_class_labels(call: ModelCall) -> np.ndarray:
    return np.arange(max(2, call["outputs"]))


def _predict_probabilities(classifier: Any, x: np.ndarray) -> np.ndarray:
    if hasattr(classifier, "predict_proba"):
        return classifier.predict_proba(x)
    if not hasattr(classifier, "decision_function"):
        return classifier.predict(x)[:, None] == classifier.classes_
    margins = classifier.decision_function(x)
    return softmax(margins, 1) if margins.ndim > 1 else expit(np.c_[-margins, margins])


def _to_list(model: Any) -> list[Any]:
    return model if isinstance(model, list) else [model]


def _unwrap_singleton(estimators: list[Any]) -> Any:
    return estimators if len(estimators) > 1 else estimators[0]
