"""Inferring from an estimator's structure which form of the data it expects."""

import inspect
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Binarizer, FunctionTransformer, PowerTransformer
from sklearn.utils import InputTags, get_tags

from skerry.guest.exchange import UnscaledScope

_KNOWN_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_TREE_MODULES = re.compile(r"xgboost|lightgbm|sklearn\.(tree|ensemble\._(forest|gb|hist))")
_SCALE_SENSITIVE_MODULES = re.compile(
    r"sklearn\.(linear_model|svm|neural_network|kernel_ridge|gaussian_process)"
)
"""Their default penalties, margins and step sizes assume a target of about unit variance."""
_DELEGATING_MODULES = re.compile(
    r"sklearn\.(compose|pipeline|model_selection|multioutput|ensemble\._(voting|stacking))"
)
"""Their meta-estimators pass the input on without validating it."""
_LEVEL_ESTIMATORS = (TransformedTargetRegressor, PoissonRegressor, GammaRegressor, TweedieRegressor)
_LEVEL_LOSSES = re.compile(r"poisson|gamma|tweedie|squaredlog|mape|percentage|xentropy|logistic")
_COLUMN_PARAMETERS = re.compile(r"monoton|interaction_c|categorical_feature")


class MissingSupport(IntEnum):
    """What an estimator does with a missing value in a column."""

    REJECTS = 0
    ACCEPTS = 1
    """A transformer passes it on, and a predictor handles it natively."""
    REMOVES = 2
    """It imputes the value or drops the column."""


def infer_unscaled_scope(estimator: Any) -> UnscaledScope:
    components = list_components(estimator)
    if (
        needs_target_levels(estimator)
        or needs_unscaled_inputs(estimator)
        or list_column_references(estimator)
        or any(isinstance(component, ColumnTransformer) for component in components)
    ):
        return "always"
    if any(_SCALE_SENSITIVE_MODULES.match(_get_module(component)) for component in components):
        return "never"
    # A forecast's change from the latest value is easier to learn than its level.
    return "tables"


def needs_target_levels(estimator: Any) -> bool:
    """Return whether a regressor's fit depends on where the target's zero is."""
    if get_tags(estimator).estimator_type != "regressor":
        return False
    return any(isinstance(item, _LEVEL_ESTIMATORS) for item in list_components(estimator)) or any(
        inspect.isfunction(value) or (isinstance(value, str) and _LEVEL_LOSSES.search(value))
        for name, value in estimator.get_params().items()
        if name.endswith(("loss", "objective", "criterion"))
    )


def has_log_link(estimator: Any) -> bool:
    """Return whether a regressor models the logarithm of the target, or a similar transform."""

    def is_log_linked(component: Any) -> bool:
        if isinstance(component, TransformedTargetRegressor):
            function = getattr(component.transformer, "func", component.func)
            is_logarithm = function in (np.log, np.log1p, np.log2, np.log10)
            return is_logarithm or isinstance(component.transformer, PowerTransformer)
        if isinstance(component, TweedieRegressor):
            return component.link == "log" or (component.link == "auto" and component.power > 0)
        is_poisson = getattr(component, "loss", None) == "poisson"
        return is_poisson or isinstance(component, PoissonRegressor | GammaRegressor)

    return any(map(is_log_linked, list_components(estimator)))


def needs_unscaled_inputs(estimator: Any) -> bool:
    """Return whether a step that receives every column may depend on the columns' units."""
    tags = _get_input_tags(estimator)
    if (
        _has_custom_methods(estimator)
        or isinstance(estimator, FunctionTransformer | Binarizer)
        or getattr(estimator, "method", None) == "box-cox"
        or tags.positive_only
        or (tags.categorical and not is_tree_model(estimator))
    ):
        return True
    if isinstance(estimator, ColumnTransformer):
        return needs_unscaled_inputs(estimator.remainder)
    return any(map(needs_unscaled_inputs, _list_children(estimator)))


def has_custom_components(estimator: Any) -> bool:
    return any(map(_has_custom_methods, list_components(estimator)))


def is_tree_model(estimator: Any) -> bool:
    return bool(_TREE_MODULES.match(_get_module(estimator)))


def restricts_column_names(estimator: Any) -> bool:
    """Return whether a component rejects punctuation in column names."""
    modules = map(_get_module, list_components(estimator))
    return any(module.startswith(("xgboost", "lightgbm")) for module in modules)


def list_components(estimator: Any) -> list[Any]:
    """Return `estimator` and every estimator nested in it."""
    return [estimator, *filter(_is_estimator, estimator.get_params().values())]


def list_column_references(estimator: Any) -> list[str]:
    """Return the strings in parameters that take column names, such as `monotonic_cst`."""
    return [
        string
        for name, value in estimator.get_params().items()
        if _COLUMN_PARAMETERS.search(name) and not isinstance(value, str)
        for string in _iter_strings(value)
    ]


def iter_input_column_transformers(estimator: Any) -> Iterator[ColumnTransformer]:
    """Yield the column transformers that receive `estimator`'s own input."""
    if isinstance(estimator, ColumnTransformer):
        yield estimator
    else:
        children = _list_children(estimator)
        for child in children[:1] if isinstance(estimator, Pipeline) else children:
            yield from iter_input_column_transformers(child)


def infer_missing_support(estimator: Any, column: str | None) -> MissingSupport:
    """Trace a missing value in `column`, or in any column if None, through `estimator`.

    The tags of a pipeline or a column transformer do not reflect those of its steps. The input
    column transformers must select by name.
    """
    if not _is_estimator(estimator):
        return MissingSupport.REMOVES if estimator == "drop" else MissingSupport.ACCEPTS
    if isinstance(estimator, Pipeline):
        for index, step in enumerate(_list_children(estimator)):
            support = infer_missing_support(step, None if index else column)
            if support != MissingSupport.ACCEPTS:
                return support
        return MissingSupport.ACCEPTS
    if isinstance(estimator, ColumnTransformer):
        branches = [
            transformer
            for _, transformer, selector in estimator.transformers
            if column is None or column in _iter_strings(selector)
        ]
        if column is None or not branches:
            branches.append(estimator.remainder)
        return min(infer_missing_support(branch, None) for branch in branches)
    module = _get_module(estimator)
    if _DELEGATING_MODULES.match(module) and (children := _list_children(estimator)):
        return min(infer_missing_support(child, column) for child in children)
    if module.startswith("sklearn.impute"):
        return MissingSupport.REMOVES
    if isinstance(estimator, FunctionTransformer):
        return MissingSupport(not estimator.validate)
    return MissingSupport(_get_input_tags(estimator).allow_nan)


def _list_children(estimator: Any) -> list[Any]:
    """Return the directly nested estimators that process inputs rather than the target."""
    if not _is_estimator(estimator):
        return []
    children = []
    for name, value in estimator.get_params(deep=False).items():
        if isinstance(value, list | tuple):
            children += [item[1] for item in value if isinstance(item, tuple) and len(item) > 1]
        elif not (name == "transformer" and isinstance(estimator, TransformedTargetRegressor)):
            children.append(value)
    return list(filter(_is_estimator, children))


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | set | dict):
        for item in value:
            yield from _iter_strings(item)


def _has_custom_methods(estimator: Any) -> bool:
    methods = (getattr(type(estimator), name, None) for name in ("fit", "transform", "predict"))
    return any(
        method.__module__.partition(".")[0] not in _KNOWN_LIBRARIES for method in methods if method
    )


def _get_input_tags(estimator: Any) -> InputTags:
    try:
        return get_tags(estimator).input_tags
    except AttributeError:  # A pipeline's step need not inherit from BaseEstimator.
        return InputTags()


def _get_module(estimator: Any) -> str:
    """Return the module of the first class of a known library in `estimator`'s hierarchy."""
    modules = (base.__module__ for base in type(estimator).__mro__)
    return next((name for name in modules if name.partition(".")[0] in _KNOWN_LIBRARIES), "")


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "get_params") and not inspect.isclass(value)
