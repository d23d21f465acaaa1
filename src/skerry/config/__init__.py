"""The job configuration: task, model, method and their settings, validated together."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator

from skerry.config.architecture import ArchitectureSettings
from skerry.config.boosting import BoostingSettings
from skerry.config.conventions import ConventionSettings
from skerry.config.custom_model import CustomModelSettings
from skerry.config.deployment import DeploymentSettings
from skerry.config.disclosure import DisclosureSettings
from skerry.config.distribution import DistributionSettings
from skerry.config.documents import read_toml
from skerry.config.future_inputs import FutureInputSettings
from skerry.config.grids import GridSettings
from skerry.config.imputation import ImputationSettings
from skerry.config.language import LanguageModelSettings
from skerry.config.nwp import AUXILIARY_PATH_SETTINGS, NwpSettings
from skerry.config.problem import TaskSettings
from skerry.config.reader_options import DataPaths, ReaderOptions, resolve_data_path
from skerry.config.series import SeriesSettings
from skerry.config.settings import Names
from skerry.config.simulation import SimulationSettings
from skerry.config.tables import TabularSettings
from skerry.config.training import TrainingSettings
from skerry.errors import SkerryError

_ModelNames = Annotated[
    str,
    BeforeValidator(lambda v: ",".join(map(str, v)) if isinstance(v, list | tuple) else v),
    AfterValidator(lambda v: ",".join(dict.fromkeys(name.strip() for name in v.split(",")))),
]


class Job(
    DeploymentSettings,
    DisclosureSettings,
    SimulationSettings,
    CustomModelSettings,
    BoostingSettings,
    LanguageModelSettings,
    ArchitectureSettings,
    TrainingSettings,
    GridSettings,
    TabularSettings,
    ImputationSettings,
    ConventionSettings,
    FutureInputSettings,
    NwpSettings,
    SeriesSettings,
    ReaderOptions,
    DistributionSettings,
    TaskSettings,
):
    model: _ModelNames = "linear,trees"
    """The model to train. Several, joined by commas, are blended. A custom model is FILE.py:CLASS.
    """

    beside: Names = ()
    """Other methods to train and evaluate for comparison, such as round-robin,ensemble."""

    contribution: bool = False
    """In simulation, measure each owner's contribution to the others by leave-one-out."""

    refit: bool = True
    """After evaluation, refit with the selected settings on all rows. Otherwise save the evaluated
    model.
    """

    predictions: bool = False
    """Also write every scored prediction to predictions.parquet."""

    data: DataPaths = ()
    """Files, directories or URLs of Zarr stores. In job.toml, paths are relative to that file."""

    out: Path | None = None
    """The output directory of the run."""

    @property
    def model_names(self) -> list[str]:
        return self.model.split(",")

    @property
    def direction_targets(self) -> list[str]:
        return [name for name in self.target if name in self.directions]

    @property
    def has_custom_code(self) -> bool:
        return ":" in self.model

    @property
    def image_digest(self) -> str | None:
        """The SHA-256 of the model's container image, once the job is packed."""
        match = re.fullmatch(r"image:([0-9a-f]{64})", self.model)
        return match[1] if match else None

    @classmethod
    def read(cls, path: Path, **changes: Any) -> Self:
        """Read the job in the TOML file `path`, with `changes` overriding its settings."""
        try:
            job = cls.of(**read_toml(path))
        except OSError as error:
            raise SkerryError(f"Cannot read the job {path}: {error.strerror}.") from None
        except (ValueError, SkerryError) as error:
            raise SkerryError(f"{path} is not a valid job: {error}") from None
        prefix, _, archive_path = job.model.partition(":")
        if prefix == "image" and not job.image_digest:
            job = job.replace(model=f"image:{path.parent / archive_path}")
        elif ".py:" in job.model and not job.code:
            job = job.replace(model=str(path.parent / job.model))
        return job.resolve_paths(path.parent).replace(**changes)

    def resolve_paths(self, base_directory: Path | None = None) -> Self:
        """Resolve the input paths against `base_directory` or the working directory."""
        paths = {
            name: [resolve_data_path(item, base_directory) for item in getattr(self, name)]
            for name in ("data", *AUXILIARY_PATH_SETTINGS)
        }
        return self.replace(**paths)

    @property
    def has_lead_inputs(self) -> bool:
        """Whether this resolved forecast has inputs that are known ahead."""
        return bool(
            self.nwp_variables or self.site_attributes or self.future_covariates or self.holidays
        )

    def to_toml(self) -> str:
        """Serialize every setting except `out`, so that a rerun cannot overwrite this run."""
        excluded = {"out", "has_default_inputs"}  # The file names its inputs.
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True, exclude=excluded))
