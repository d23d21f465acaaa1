"""A forecast's examples as one row per origin and lead, with the history forecast as an offset."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skerry.datasets.example_refs import ExamplesView
from skerry.datasets.example_schema import Feature
from skerry.datasets.examples import Examples, LeadInputs, RowIndex, SplitName
from skerry.federation import OwnerContext
from skerry.storage.records import Record

SITE_FEATURE = Feature("site", categories=2**23)
"""Each of its codes is exact in float32."""
_FOURIER_FEATURE_COUNT = 128
_CACHE_KEY = "lead rows"
_MAX_BATCH_ROW_COUNT = 16_384
_MAX_LEADS_PER_SAMPLED_ORIGIN = 24
_HINGE_Z_SCORES = (-1, 0, 1)
_DECAY_STEP_COUNTS = (2, 8, 32)
_MAX_Z_SCORE = 20


class RowScaling(Record, id="by_lead.row_scaling"):
    """By column of `LeadRows.features`."""

    means: np.ndarray
    scales: np.ndarray
    fill_values: np.ndarray
    """What trees read for a missing value. NaN for a column that has missing values in training."""
    primary_columns: np.ndarray
    """The columns that a linear model also gets hinges and interactions with the lead of."""
    kernel_columns: np.ndarray
    kernel_weights: np.ndarray
    """By each of `kernel_columns` and random Fourier feature. The last row has the phases."""

    @property
    def input_count(self) -> int:
        """The number of columns of `LeadExamples.get_inputs`."""
        expansion_count = len(_HINGE_Z_SCORES) + len(_DECAY_STEP_COUNTS)
        primary_count = expansion_count * len(self.primary_columns)
        return len(self.means) + primary_count + self.kernel_weights.shape[1]


@dataclass(frozen=True)
class LeadRows:
    """Arrays by row."""

    features: np.ndarray
    """The lead, the history forecasts and their levels, some origin inputs, then lead inputs."""
    residuals: np.ndarray
    """By target, the scaled outputs minus the history forecast."""
    offsets: np.ndarray
    units: np.ndarray
    site_codes: np.ndarray


@dataclass(frozen=True, eq=False)
class OriginBatch:
    """Some origins of `examples`, with the inputs that all their rows are built from."""

    examples: Examples
    index: RowIndex
    history_weights: np.ndarray

    @cached_property
    def lead_inputs(self) -> LeadInputs:
        return self.examples.get_lead_inputs(self.index)

    @cached_property
    def inputs(self) -> np.ndarray:
        return self.examples.get_inputs(self.index)

    @cached_property
    def history_forecasts(self) -> np.ndarray:
        """By origin, lead and target."""
        return self.split_leads(self.inputs @ self.history_weights[:-1] + self.history_weights[-1])

    def split_leads(self, outputs: np.ndarray) -> np.ndarray:
        """Reshape an array by origin and output to one by origin, lead and target."""
        return outputs.reshape(len(outputs), -1, self.lead_inputs.has_nwp.shape[1]).swapaxes(1, 2)

    def build_rows(self, view: LeadView, mask: np.ndarray, targets: np.ndarray | None) -> LeadRows:
        """Return the rows in `mask`, which is by origin and lead like `targets`."""
        origins, leads = np.nonzero(mask)
        forecasts = self.history_forecasts[mask]
        scaling = self.examples.get_output_scaling(self.index)
        offsets, units = (self.split_leads(values)[mask] for values in scaling)
        columns = [
            leads[:, None] + 1,
            forecasts,
            offsets / units + forecasts,
            self.inputs[:, view.origin_columns][origins],
            self.lead_inputs.values[mask][:, view.lead_columns],
        ]
        return LeadRows(
            features=np.concatenate(columns, 1, dtype=np.float32),
            residuals=(np.nan if targets is None else targets[mask]) - forecasts,
            offsets=offsets + units * forecasts,
            units=units,
            site_codes=self.lead_inputs.site_codes[origins],
        )


class LeadView(ExamplesView, id="by_lead.view"):
    """Selects the rows that have an observed target and the inputs that one model needs."""

    history_weights: np.ndarray
    lead_count: int
    needs_nwp: bool
    origin_columns: np.ndarray
    lead_columns: np.ndarray
    has_site_codes: bool = False
    """Whether trees may split on the site. Only a model that sends no sums may."""
    sample_fraction: float = 1
    scaling: RowScaling | None = None

    @cached_property
    def cache_key(self) -> str:
        checksum = zlib.crc32(self.history_weights.tobytes())
        return f"{checksum} {self.needs_nwp} {self.sample_fraction}"

    def select_examples(
        self, owner: OwnerContext, examples: Examples, split: SplitName
    ) -> LeadExamples:
        if owner.cache.get(_CACHE_KEY, (None,))[0] != self.cache_key:
            owner.cache[_CACHE_KEY] = self.cache_key, {}
        rows_by_split = owner.cache[_CACHE_KEY][1]
        if split not in rows_by_split:
            rows_by_split[split] = self._sample_rows(examples)
        return self.create_examples(rows_by_split[split], examples)

    def create_examples(self, rows: LeadRows, examples: Examples) -> LeadExamples:
        mask = examples.get_direction_mask()
        return LeadExamples(rows, self, None if mask is None else mask[:: self.lead_count])

    def get_row_mask(self, inputs: LeadInputs) -> np.ndarray:
        return inputs.has_nwp if self.needs_nwp else inputs.has_covariates

    def _sample_rows(self, examples: Examples) -> LeadRows:
        # The leads of one origin are correlated, so a long horizon keeps more origins.
        origin_fraction = self.sample_fraction * max(
            1, self.lead_count / _MAX_LEADS_PER_SAMPLED_ORIGIN
        )
        rng = np.random.default_rng(0)
        indices = np.flatnonzero(rng.random(len(examples)) < origin_fraction)
        lead_fraction = self.sample_fraction / min(origin_fraction, 1)
        parts, size = [], compute_batch_size(self.lead_count)
        for start in range(0, len(indices), size):
            batch = OriginBatch(examples, indices[start : start + size], self.history_weights)
            targets = batch.split_leads(examples.get_targets(batch.index))
            mask = self.get_row_mask(batch.lead_inputs) & ~np.isnan(targets).all(2)
            mask &= rng.random(mask.shape) < lead_fraction
            parts.append(vars(batch.build_rows(self, mask, targets)).values())
        if parts:
            return LeadRows(*map(np.concatenate, zip(*parts, strict=True)))
        target_count = self.history_weights.shape[1] // self.lead_count
        column_count = 1 + 2 * target_count + len(self.origin_columns) + len(self.lead_columns)
        outputs = np.zeros((0, target_count), np.float32)
        features = np.zeros((0, column_count), np.float32)
        return LeadRows(features, outputs, outputs, outputs, np.zeros(0, np.int64))


@dataclass(frozen=True, eq=False)
class LeadExamples(Examples):
    rows: LeadRows
    view: LeadView
    direction_mask: np.ndarray | None

    def __len__(self) -> int:
        return len(self.rows.features)

    def get_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        scaling, features = self.view.scaling, self.rows.features[index]
        assert scaling
        scores = (features - scaling.means) * scaling.scales
        np.copyto(scores, 0, where=np.isnan(scores))
        scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE, out=scores)
        primary, elapsed = scores[:, scaling.primary_columns], features[:, :1] - 1
        hinges = [np.maximum(primary - knot, 0) for knot in _HINGE_Z_SCORES]
        decays = [primary * np.exp(-elapsed / count) for count in _DECAY_STEP_COUNTS]
        weights = scaling.kernel_weights
        waves = 2**0.5 * np.cos(scores[:, scaling.kernel_columns] @ weights[:-1] + weights[-1])
        return np.concatenate([scores, *hinges, *decays, waves], 1)

    def get_raw_inputs(self, index: RowIndex = slice(None)) -> np.ndarray:
        assert self.view.scaling
        features = self.rows.features[index]
        filled = np.where(np.isnan(features), self.view.scaling.fill_values, features)
        if not self.view.has_site_codes:
            return filled
        codes = self.rows.site_codes[index, None] % SITE_FEATURE.categories
        return np.concatenate([filled, codes], 1, dtype=np.float32)

    def get_targets(self, index: RowIndex = slice(None)) -> np.ndarray:
        return self.rows.residuals[index]

    def get_output_scaling(self, index: RowIndex = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.offsets[index], self.rows.units[index]

    def get_direction_mask(self) -> np.ndarray | None:
        return self.direction_mask


def sample_kernel_weights(column_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `RowScaling.kernel_weights`, with which a ridge approximates a Gaussian kernel's."""
    count = _FOURIER_FEATURE_COUNT if column_count else 0
    frequencies = rng.normal(size=(column_count, count)) / max(column_count, 1) ** 0.5
    return np.vstack([frequencies, rng.uniform(-np.pi, np.pi, count)], dtype=np.float32)


def compute_batch_size(lead_count: int) -> int:
    """Return the number of origins whose rows are built at once."""
    return max(1, _MAX_BATCH_ROW_COUNT // lead_count)


def evict_rows(owner: OwnerContext) -> None:
    owner.cache.pop(_CACHE_KEY, None)
