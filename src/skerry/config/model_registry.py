"""Every built-in model and its capabilities, which are known without importing the model."""

from dataclasses import dataclass
from typing import Literal

from skerry.errors import SkerryError, format_list, format_suggestion


@dataclass(frozen=True)
class ModelSpec:
    class_path: str
    extra: Literal["torch", "lm", "grid"] | None = None
    """The optional dependencies that it needs."""
    input_format: Literal["features", "windows", "grid"] = "features"
    """Whether an example is a row of features, a window of a series, or fields on a grid."""
    settings: tuple[str, ...] = ()
    """The architecture and language-model settings that it uses. A job may give no others."""


def _describe_series_model(class_path: str, *settings: str) -> ModelSpec:
    return ModelSpec(f"skerry.models.series.{class_path}", "torch", "windows", settings)


_SIZE = ("size", "layers", "width")
_BACKBONE = ("layers", "backbone", "backbone_hash", "backbone_bits", "shortcut")

MODELS = {
    "linear": ModelSpec("skerry.models.linear:LinearEstimator"),
    "trees": ModelSpec("skerry.models.trees:BoostedTreesEstimator"),
    "mlp": ModelSpec("skerry.models.networks.mlp:Mlp", "torch"),
    "tabnet": ModelSpec("skerry.models.networks.tabnet:TabNet", "torch"),
    "dlinear": _describe_series_model("dlinear:DLinear"),
    "lightts": _describe_series_model("lightts:LightTS", "size", "width"),
    "patchtst": _describe_series_model("patchtst:PatchTST", *_SIZE),
    "itransformer": _describe_series_model("itransformer:ITransformer", *_SIZE),
    "transformer": _describe_series_model("transformer:Transformer", *_SIZE),
    "informer": _describe_series_model("informer:Informer", *_SIZE),
    "reformer": _describe_series_model("reformer:Reformer", *_SIZE),
    "pyraformer": _describe_series_model("pyraformer:Pyraformer", *_SIZE),
    "gpt4ts": ModelSpec("skerry.models.language.gpt4ts:Gpt4ts", "lm", "windows", _BACKBONE),
    "lm-weather": ModelSpec(
        "skerry.models.language.lm_weather:LmWeather",
        "lm",
        "windows",
        (*_BACKBONE, "rank", "components", "generators"),
    ),
    "fourcastnet": ModelSpec("skerry.models.grids.fourcastnet:FourCastNet", "grid", "grid", _SIZE),
    "pangu": ModelSpec("skerry.models.grids.pangu:Pangu", "grid", "grid", _SIZE),
}
_CUSTOM_MODEL = ModelSpec("skerry.models.custom:CustomEstimator")


def get_model_spec(name: str) -> ModelSpec:
    """Return the spec of a built-in model, or that of custom code for FILE.py:CLASS."""
    if ":" in name:
        return _CUSTOM_MODEL
    if name not in MODELS:
        raise SkerryError(
            f"There is no model {name!r}.{format_suggestion(name, MODELS)} "
            f"The models are {format_list(MODELS)}, or your own as FILE.py:CLASS."
        )
    return MODELS[name]
