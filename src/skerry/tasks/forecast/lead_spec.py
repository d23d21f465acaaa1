"""The features that are known ahead for each lead. They depend only on the job."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from skerry.data.nwp.derived_variables import find_wind_components
from skerry.datasets.example_schema import LeadFeature, LeadSchema
from skerry.datasets.examples import CALENDAR_SOURCE
from skerry.tasks.forecast.feature_spec import FeatureSpec
from skerry.tasks.series.spec import SECONDS_PER_DAY

HOLIDAY_SOURCE, RUN_SOURCE = "holidays", "NWP run"
_MAX_DETAILED_VARIABLE_COUNT, _MAX_PRIMARY_VARIABLE_COUNT = 8, 16
_MAX_ORIGIN_COLUMN_COUNT = 64
_MAX_STEPS_PER_NEIGHBOR = 6

type Statistic = Literal["value", "mean", "std", "mean since origin", "change since origin"]


class SeriesFeature(NamedTuple):
    """A statistic of one series around each lead's valid time."""

    variable: str
    component: Literal["", "sin", "cos"]
    statistic: Statistic
    start: int = 0
    """In steps from the valid time, the offset of a value or of the first step of a window."""
    stop: int = 0
    """The offset of the last step of a window."""

    @property
    def name(self) -> str:
        offsets = {"value": f" {self.start:+}", "mean": f" {self.start:+} to {self.stop:+}"}
        offsets["std"] = offsets["mean"]
        label = f"{self.variable} {self.component}".strip()
        return f"{label}: {self.statistic}{offsets.get(self.statistic, '')}"

    @property
    def is_current_value(self) -> bool:
        return self.statistic == "value" and not self.start and not self.component


@dataclass(frozen=True)
class LeadSpec:
    spec: FeatureSpec

    @cached_property
    def targets_by_variable(self) -> dict[str, int]:
        """The NWP variables that forecast a target, as NAME or NAME_MODEL, with its index."""
        job = self.spec.job
        return {
            variable: index
            for index, target in enumerate(job.target)
            for variable in job.nwp_variables
            if (variable == target or variable.startswith(f"{target}_"))
            and not variable.endswith("_spread")
            and target not in job.directions
            and variable not in job.nwp_directions
        }

    @cached_property
    def error_variables(self) -> list[str]:
        """The NWP variables whose recent errors are features."""
        return [*self.targets_by_variable] if self.spec.lookback else []

    @cached_property
    def nwp_radius(self) -> int:
        """The largest offset of `nwp_features`."""
        return max(max(-item.start, item.start, item.stop) for item in self.nwp_features)

    @cached_property
    def nwp_features(self) -> list[SeriesFeature]:
        job, seconds = self.spec.job, self.spec.frequency.seconds
        spacing = min(max(3600 // seconds, 1), _MAX_STEPS_PER_NEIGHBOR)
        near, far = (3 * spacing, 12 * spacing) if seconds < SECONDS_PER_DAY else (1, 3)
        major_count = len(job.nwp_variables) - len(self._minor_variables)
        features = []
        for name in job.nwp_variables:
            if name in job.nwp_directions:
                features += [SeriesFeature(name, part, "value") for part in ("sin", "cos")]
                features.append(SeriesFeature(name, "", "value"))
                continue
            features += [
                SeriesFeature(name, "", "value"),
                SeriesFeature(name, "", "mean", -near, near),
            ]
            if name in self._minor_variables:
                continue
            is_detailed = major_count <= _MAX_DETAILED_VARIABLE_COUNT
            is_detailed |= name in self.targets_by_variable
            offsets = (-3, -2, -1, 1, 2, 3) if is_detailed else (-1, 1)
            features += [SeriesFeature(name, "", "value", spacing * count) for count in offsets]
            features.append(SeriesFeature(name, "", "mean since origin"))
            if self.spec.lookback:
                features.append(SeriesFeature(name, "", "change since origin"))
            if is_detailed:
                features += [
                    SeriesFeature(name, "", "mean", -far, far),
                    SeriesFeature(name, "", "std", -near, near),
                ]
        return features

    @cached_property
    def covariate_features(self) -> list[SeriesFeature]:
        """None reads a later step, as a treatment may be a reaction to the target."""
        job, features = self.spec.job, []
        for name in job.future_covariates:
            if name in job.directions:
                features += [SeriesFeature(name, part, "value") for part in ("sin", "cos")]
                continue
            features += [SeriesFeature(name, "", "value", offset) for offset in (0, -1, -2, -3)]
            features += [
                SeriesFeature(name, "", "mean since origin"),
                SeriesFeature(name, "", "change since origin"),
            ]
        return features

    @cached_property
    def calendar_indices(self) -> list[int]:
        """The inputs of `FeatureSpec` that are also computed at each valid time."""
        return [
            index
            for index, feature in enumerate(self.spec.inputs)
            if feature.value.channel.transform in ("sin", "cos")
        ]

    @cached_property
    def schema(self) -> LeadSchema:
        """Its features are in the order of `compute_lead_inputs`."""
        job, features = self.spec.job, []
        by_priority = dict.fromkeys([*self.targets_by_variable, *job.nwp_variables])
        scalars = [name for name in by_priority if name not in self._minor_variables]
        for item in self.nwp_features:
            is_primary = item.variable in scalars[:_MAX_PRIMARY_VARIABLE_COUNT] and (
                item.is_current_value or item.statistic == "change since origin"
            )
            is_interacting = item.statistic == "mean" and item.stop < self.nwp_radius
            is_interacting |= item.is_current_value != (item.variable in job.nwp_directions)
            source = f"NWP {item.variable}"
            features.append(
                LeadFeature(f"NWP {item.name}", source, True, is_primary, is_interacting)
            )
        features += [
            LeadFeature(f"NWP {name}: error {label}", f"NWP {name}", True, True)
            for name in self.error_variables
            for label in ("at origin", "over season", "over lookback", "at this phase")
        ]
        if job.nwp_variables:
            features += [LeadFeature(f"NWP {name}", RUN_SOURCE, True) for name in ("lead", "age")]
        features += [
            LeadFeature(item.name, item.variable, is_primary=not (item.start or item.component))
            for item in self.covariate_features
        ]
        if job.holidays:
            features += [
                LeadFeature(f"{kind} {label}", HOLIDAY_SOURCE)
                for label in ("at valid time", "before", "after", "at origin")
                for kind in ("holiday", "day off")
            ]
        for index in self.calendar_indices:
            name = self.spec.inputs[index].name
            is_interacting = name in ("hour: sin 1", "hour: cos 1") and bool(job.nwp_variables)
            features.append(
                LeadFeature(f"{name} at valid time", CALENDAR_SOURCE, is_interacting=is_interacting)
            )
        features += [LeadFeature(name, name) for name in job.site_attributes]
        return LeadSchema(tuple(features), self._select_origin_columns())

    @cached_property
    def _minor_variables(self) -> set[str]:
        """The NWP variables with few features: directions, wind components and spreads."""
        job = self.spec.job
        components = {*find_wind_components(job.nwp_variables)} - {*job.target}
        spreads = {name for name in job.nwp_variables if name.endswith("_spread")}
        return components | spreads | {*job.nwp_directions}

    def _select_origin_columns(self) -> tuple[int, ...]:
        """Return a few inputs of each variable. The history forecast sums up the others."""
        spec = self.spec
        common = {
            index
            for index, feature in enumerate(spec.inputs)
            if feature.value in spec.common_values or feature.value.channel.transform == "std"
        }
        # Each group is taken only if all of it fits.
        selected = {index for index in common if spec.inputs[index].source in spec.job.target}
        for group in (spec.latest_input_indices, common):
            if len(selected.union(group)) <= _MAX_ORIGIN_COLUMN_COUNT:
                selected.update(group)
        return tuple(sorted(selected))
