"""The base classes of series networks that are built on a frozen GPT-2 backbone."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from copy import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skerry.config import Job
from skerry.config.language import DEFAULT_BACKBONE
from skerry.config.unused_settings import reject_unused_settings
from skerry.config.values import SettingValues
from skerry.data.resampling import Frequency
from skerry.datasets.calendar_cycles import compute_season_length
from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.federation import OwnerContext
from skerry.models.language.backbone import Backbone
from skerry.models.language.head import Head, Shortcut
from skerry.models.language.pretrained import load_pretrained_weights
from skerry.models.networks.fitted_network import FittedNetwork
from skerry.models.series.base import Past, SeriesNetwork, Span, WindowAdapter, get_task_name
from skerry.models.series.blocks import Patches, RevIN
from skerry.training.learner import resolve_device
from skerry.training.trainer_state import RoundLog, Snapshot

DEFAULT_LAYER_COUNT = 5
MAX_HEAD_WEIGHT_COUNT = 200_000_000
"""Training holds about ten copies of the head's weights in memory."""


class Adapter(nn.Module):
    """Passes each target's patches independently through the backbone and a head."""

    def __init__(self, span: Span, backbone: Backbone, shortcut: Shortcut | None) -> None:
        super().__init__()
        self.span, self.backbone, self.shortcut = span, backbone, shortcut
        self.norm = RevIN(span.targets, affine=False)
        self.patches = Patches(span.length, backbone.width)
        self.head = Head(self.patches.count, backbone.width, span)

    def forward(self, past: Past) -> Tensor:
        targets = slice(self.span.targets)
        normalized, moments = self.norm(past.values[..., targets], past.seen[..., targets])
        outputs = self.head(self.backbone(self.embed_tokens(normalized, past)))
        outputs = self.norm.denormalize_values(outputs, moments)
        return outputs if self.shortcut is None else outputs + self.shortcut(past.values)

    def embed_tokens(self, normalized: Tensor, past: Past) -> Tensor:
        return self.patches(normalized)


class _ClosedFormWindowAdapter(WindowAdapter):
    def solve_initial_weights(self, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        def to_regression_pair(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            past = self.to_past(x)
            changes = y.unflatten(1, (self.window.targets, -1)).mT
            return past.values, changes + self.get_output_offset(past)

        shortcut: Any = self.net.shortcut
        weights = shortcut.fit_weights(to_regression_pair(*batch) for batch in batches)
        return {"net.shortcut.weight": weights}


class LanguageNetwork(SeriesNetwork):
    minimize_traffic = True
    least_epoch = 0.01
    defaults = SeriesNetwork.defaults | {
        "rounds": 3,
        "local_epochs": 1,
        "local_steps": 2,
        "batch_size": 16,
        "lr": 0.003,
        "schedule": "linear",
        "weight_decay": 0,
        "averaging": 0,
        "patience": 10,
        "finetune": 0,
    }

    @abstractmethod
    def build_adapter(self, span: Span, shortcut: Shortcut | None) -> Adapter: ...

    @classmethod
    def get_default_settings(cls, job: Job) -> SettingValues:
        stride = {"stride": 24} if get_task_name(job) == "forecast" and not job.origin_times else {}
        return {"inputs": (), "backbone": DEFAULT_BACKBONE, "layers": DEFAULT_LAYER_COUNT, **stride}

    @classmethod
    def get_pinned_settings(cls, job: Job) -> SettingValues:
        backbone = load_pretrained_weights(job.backbone or DEFAULT_BACKBONE, job.backbone_hash)
        return {"backbone_hash": backbone.hash}

    @classmethod
    def validate_job(cls, job: Job) -> None:
        super().validate_job(job)
        if len(job.model_names) > 1:
            raise SkerryError(f"Model {cls.name} cannot be part of a blend. Give it alone.")
        if set(job.private or ()) - {"none"}:
            reason = (
                f"they score shared models, and {cls.name} has private parts. Use skerry compare"
            )
            reject_unused_settings(job, ["beside", "contribution"], reason)

    def build(self) -> nn.Module:
        module: Any = super().build()
        if not self.job.shortcut:
            return module
        return _ClosedFormWindowAdapter(module.net, module.window, module.channels)

    def levels(self, span: Span) -> nn.Module:
        shortcut = Shortcut(span, self._season_length) if self.job.shortcut else None
        return self.build_adapter(span, shortcut)

    def build_backbone(self, span: Span, rank: int = 0) -> Backbone:
        job, device = self.job, resolve_device(self.job.device)
        source = load_pretrained_weights(job.backbone or DEFAULT_BACKBONE, job.backbone_hash)
        config, layers = source.config, job.layers or DEFAULT_LAYER_COUNT
        token_count = Patches(span.length, 1).count
        if layers > config.n_layer:
            raise SkerryError(f"The backbone has {config.n_layer} layers. Lower --layers to that.")
        if (
            token_count > config.n_positions
            or token_count * config.n_embd * span.horizon > MAX_HEAD_WEIGHT_COUNT
        ):
            raise SkerryError(
                f"A window of {span.length:,} steps and {span.horizon:,} outputs are too many for "
                f"{self.name}, which takes {config.n_positions:,} patches and a head of "
                f"{MAX_HEAD_WEIGHT_COUNT:,} weights. Shorten --lookback or --horizon."
            )
        bits = job.backbone_bits or (16 if job.mixed_precision or has_bfloat16(device) else 32)
        dtype = torch.bfloat16 if bits == 16 else torch.float32
        return Backbone(source, layers, token_count, rank, dtype, device)

    def get_evaluation_row_limit(self, example_count: int) -> int:
        return min(
            super().get_evaluation_row_limit(example_count),
            max(4 * (self.job.batch_size or 16), example_count // 4),
        )

    def personalize(
        self,
        owner: OwnerContext,
        examples: ExamplesRef,
        shared: FittedNetwork,
        scored: FittedNetwork | None = None,
    ) -> FittedNetwork | None:
        if not len(get_examples(owner, examples)):
            return None
        return super().personalize(owner, examples, shared, scored)

    def predict(self, model: FittedNetwork, examples: Examples) -> np.ndarray:
        if not model.is_naive:
            return super().predict(model, examples)
        window = self.shape.window
        assert window
        predicted = np.zeros((len(examples), self.shape.outputs), np.float32)
        for batch in () if window.fills else examples.iterate_batches():
            past = examples.get_windows(batch)[..., : window.targets].swapaxes(1, 2)
            changes = _predict_naive_baseline(past, self.shape.leads, self._season_length)
            predicted[batch] = changes.reshape(len(past), -1)
        return predicted

    @property
    def _season_length(self) -> int:
        return compute_season_length(Frequency.parse(self.job.every or "").seconds)

    def _build_fitted_network(self, best: Snapshot, log: Sequence[RoundLog]) -> FittedNetwork:
        model = super()._build_fitted_network(best, log)
        return replace(model, is_naive=len(best.weights) != model.parameter_count)


def _predict_naive_baseline(past: np.ndarray, horizon: int, season_length: int) -> np.ndarray:
    """Return changes from the last value: seasonal naive where it beats persistence in `past`."""
    leads = np.arange(1, horizon + 1)
    if season_length >= past.shape[-1]:
        return np.zeros((*past.shape[:-1], horizon))

    def compute_lag_error(lag: int) -> np.ndarray:
        return np.square(past[..., lag:] - past[..., :-lag]).mean(-1, keepdims=True)

    persistence_error = np.mean([compute_lag_error(lag) for lag in leads[:season_length]], 0)
    seasonal_changes = past[..., (leads - 1) % season_length - season_length] - past[..., -1:]
    return seasonal_changes * (compute_lag_error(season_length) < persistence_error)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))
