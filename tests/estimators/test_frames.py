"""The frame and target that each kind of estimator receives."""

from typing import ClassVar

import numpy as np
import polars as pl
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.ensemble import AdaBoostRegressor, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, PoissonRegressor, Ridge, SGDRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    StandardScaler,
)
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import skerry
from skerry.errors import SkerryError
from skerry.guest.exchange import UnscaledColumn
from skerry.guest.frames import iter_encodings
from skerry.guest.worker import ModelWorker


def describe_column(name, column_type="number", scaling=None, labels=()):
    return UnscaledColumn(
        name=name,
        source=name,
        type=column_type,
        is_used=True,
        scaling=scaling,
        has_missing_indicator=False,
        labels=list(labels),
    )


COLUMNS = [
    describe_column("temp", scaling=(10, 2)),
    describe_column("rain [mm]", scaling=(3, 1)),
    describe_column("species", "category", labels=["Salmon", "Trout", None]),
    describe_column("wind", "direction"),
]
X = np.array(
    [[8, 0, 0, 90], [12, 4, 1, 0], [np.nan, np.nan, np.nan, 180], [14, 1, 0, 270]], np.float32
)
Y = np.array([[10], [30], [20], [50]], np.float32)


class ArrayRegressor(RegressorMixin, BaseEstimator):
    """Uses NumPy's interface without converting its input."""

    received: ClassVar[list] = []

    def fit(self, x, y):
        self.mean_ = y.mean()
        self.coef_ = np.linalg.pinv(x.T @ x) @ x.T @ (y - self.mean_)
        self.received.append(x)
        return self

    def predict(self, x):
        return x @ self.coef_ + self.mean_


def load_worker(estimator):
    worker = ModelWorker(estimator)
    return worker, worker.handle_request({"call": "load"}, {})[0]


def fit_and_predict(estimator, new_x=X, method="ensemble", turn_count=1):
    worker, _ = load_worker(estimator)
    header = {"inputs": 6, "outputs": 1, "loss": "squared", "seed": 0, "unscaled": True}
    for name, rows in {"train": {"x": X, "y": Y}, "new": {"x": new_x}}.items():
        worker.handle_request({"call": "rows", "rows": name, "forget": []}, rows)
    _, state = worker.handle_request({"call": "start", **header}, {})
    training = {"columns": COLUMNS, "settings": {"method": method, "local_steps": 2}}
    for _ in range(turn_count):
        request = {"call": "train", "rows": "train", **header, **training}
        _, state = worker.handle_request(request, state)
    return worker.handle_request({"call": "predict", "rows": "new", **header}, state)[1]["y"][:, 0]


def encode_frame(estimator):
    _, encoder = next(iter_encodings(estimator, COLUMNS, X, False))
    return encoder.encode_rows(X)


def build_pipeline(*transformers, regressor=None, remainder="drop"):
    columns = make_column_transformer(*transformers, remainder=remainder)
    return make_pipeline(columns, LinearRegression() if regressor is None else regressor)


@pytest.mark.parametrize(
    ("estimator", "scope"),
    [
        (Ridge(), "never"),
        (SGDRegressor(), "never"),
        (SVR(), "never"),
        (make_pipeline(PolynomialFeatures(), Ridge()), "never"),
        (skerry.federated(PoissonRegressor(), scaled=True), "never"),
        (skerry.federated(XGBRegressor(), predict=lambda model, x: model.predict(x)), "never"),
        (XGBRegressor(), "tables"),
        (KNeighborsRegressor(), "tables"),
        (HistGradientBoostingRegressor(), "tables"),
        (HistGradientBoostingRegressor(loss="gamma"), "always"),
        (HistGradientBoostingRegressor(monotonic_cst={"temp": 1}), "always"),
        (XGBRegressor(objective="reg:tweedie"), "always"),
        (MLPRegressor(loss="poisson"), "always"),
        (make_pipeline(StandardScaler(), PoissonRegressor()), "always"),
        (make_pipeline(FunctionTransformer(np.log1p), Ridge()), "always"),
        (TransformedTargetRegressor(Ridge()), "always"),
        (ArrayRegressor(), "always"),
        (skerry.federated(Ridge(), scaled=False), "always"),
    ],
)
def test_the_estimator_determines_whether_rows_are_unscaled(estimator, scope):
    assert load_worker(estimator)[1]["unscaled"] == scope


def test_selected_columns_keep_their_units_and_the_remainder_is_standardized():
    transformers = (StandardScaler(), ["rain [mm]"]), (OneHotEncoder(), ["species"])
    frame = encode_frame(build_pipeline(*transformers, remainder="passthrough"))
    assert frame.columns == ["temp", "rain [mm]", "species", "wind: sin", "wind: cos"]
    assert frame["temp"].to_list() == [-1, 1, 0, 2]
    assert frame["rain [mm]"].to_list() == [0, 4, 3, 1]
    assert frame["species"].to_list() == ["Salmon", "Trout", "missing", "Salmon"]
    assert frame["wind: sin"].to_list() == pytest.approx([1, 0, 0, -1])


@pytest.mark.parametrize(
    ("estimator", "expected_null_counts"),
    [
        (build_pipeline((SimpleImputer(), ["temp"]), (StandardScaler(), ["rain [mm]"])), [1, 0]),
        (build_pipeline(("passthrough", [0, 1]), regressor=DecisionTreeRegressor()), [1, 1]),
        (TransformedTargetRegressor(DecisionTreeRegressor()), [1, 1]),
        (make_pipeline(PolynomialFeatures(), DecisionTreeRegressor()), [0, 0]),
        (AdaBoostRegressor(DecisionTreeRegressor()), [0, 0]),
    ],
)
def test_a_value_stays_missing_only_where_the_estimator_handles_it(estimator, expected_null_counts):
    assert list(encode_frame(estimator).null_count().row(0)[:2]) == expected_null_counts


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("temp", "temp"),
        ([0, -1], ["temp", "wind"]),
        (slice("temp", "rain [mm]"), ["temp", "rain [mm]"]),
        ([False, False, True, False], ["species"]),
        (make_column_selector(dtype_include=[object, "category"]), ["species"]),
        (make_column_selector("n", dtype_include=np.number), ["rain [mm]", "wind"]),
        (lambda frame: frame.select(pl.col(pl.String)).columns, ["species"]),
    ],
)
def test_selectors_refer_to_the_input_columns(selector, expected):
    pipeline, _ = next(iter_encodings(build_pipeline(("passthrough", selector)), COLUMNS, X, False))
    assert pipeline[0].transformers[0][2] == expected


@pytest.mark.parametrize("encoder", [OneHotEncoder(), OrdinalEncoder()])
def test_a_category_of_another_owner_is_predicted_as_a_missing_one(encoder):
    imputed_encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), encoder)
    new_x = np.array([[8, 0, 2, 0], [8, 0, np.nan, 0]], np.float32)
    predicted = fit_and_predict(build_pipeline((imputed_encoder, ["species"])), new_x)
    assert predicted[0] == predicted[1]


def test_an_encoder_accepts_a_category_that_training_lacks():
    pipeline = build_pipeline((OneHotEncoder(), ["wind"]))
    assert fit_and_predict(pipeline, X + np.float32([0, 0, 0, 1])) == pytest.approx([27.5] * 4)


def test_a_log_link_extrapolates_the_target_history_proportionally():
    lags = np.geomspace(10, 40, 20, dtype=np.float32)[:, None]
    column = describe_column("flow: latest") | {"is_target_history": True}
    model, encoder = next(iter_encodings(PoissonRegressor(alpha=0), [column], lags, False))
    model.fit(encoder.encode_rows(lags), 0.9 * lags[:, 0])
    assert model.predict(encoder.encode_rows(np.float32([[400]]))) == pytest.approx([360], 0.05)


def test_names_that_xgboost_rejects_are_replaced_even_if_no_column_is_scaled():
    _, encoder = next(iter_encodings(XGBRegressor(), COLUMNS, X, True))
    assert encoder.encode_rows(X).columns == ["temp", "rain_mm_", "species", "wind"]


def test_a_function_of_all_columns_gets_their_units_and_one_hot_categories():
    pipeline = make_pipeline(FunctionTransformer(np.sqrt), LinearRegression())
    assert fit_and_predict(pipeline) == pytest.approx(Y[:, 0])


def test_an_estimator_that_fails_on_a_frame_gets_a_standardized_array():
    assert np.corrcoef(fit_and_predict(ArrayRegressor()), Y[:, 0])[0, 1] > 0.9
    assert ArrayRegressor.received[-1][:, 0].tolist() == [-1, 1, 0, 2]


def test_xgboost_continues_in_the_target_units_despite_brackets_in_a_name():
    model = XGBRegressor(objective="count:poisson", min_child_weight=0, n_jobs=1)
    errors = [
        abs(fit_and_predict(model, method="round-robin", turn_count=count) - Y[:, 0]).mean()
        for count in (1, 3)
    ]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (build_pipeline((StandardScaler(), ["tmep"])), "'tmep'.*Did you mean 'temp'"),
        (build_pipeline((StandardScaler(), [7])), "there are 4 columns"),
        (make_pipeline(FunctionTransformer(lambda x: x), Ridge()), "functiontransformer__func"),
        (skerry.federated(Ridge(), scaled=False, train=print), "Remove scaled"),
    ],
)
def test_an_unusable_estimator_is_rejected_with_the_remedy(estimator, message):
    with pytest.raises(SkerryError, match=message):
        fit_and_predict(estimator)
