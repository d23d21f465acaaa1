"""Writes docs/settings.md from the job's definition: python tests/docs/settings_page.py"""

import json
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from skerry.cli.options import _get_declaring_classes, _iter_annotation_types
from skerry.config import Job, limits
from skerry.config.custom_model import MAX_CODE_BYTES
from skerry.protocol.messages import MAX_MESSAGE_BYTES

PAGE_PATH = Path(__file__).parents[2] / "docs" / "settings.md"
PAGE_HEADER = """# Settings

<!-- Generated from src/skerry/config/ by: python tests/docs/settings_page.py -->

Each setting has one name: the key `batch_size` in `job.toml`, the keyword `batch_size` in Python,
and the flag `--batch-size`. A switch is turned off as `--no-refit`. Where the default is blank, the
data, the task or the model decides. Nodes and hubs have [settings of their own](deploying.md).
"""
SECTION_TITLES = {
    "TaskSettings": "Prediction task",
    "DistributionSettings": "Quantiles and probabilities",
    "GridReaderOptions": "Reading grids",
    "ReaderOptions": "Reading files",
    "ImputationSettings": "Imputation",
    "ArchitectureSettings": "Network architecture",
    "LanguageModelSettings": "Language models",
    "BoostingSettings": "Gradient-boosted trees",
    "DisclosureSettings": "Disclosure control",
    "CustomModelSettings": "Custom models",
    "SeriesSettings": "Time series",
    "NwpSettings": "NWP and site attributes",
    "FutureInputSettings": "Origins and inputs that are known ahead",
    "TabularSettings": "Tables",
    "GridSettings": "Grids",
    "TrainingSettings": "Training",
    "SimulationSettings": "Simulation",
    "DeploymentSettings": "Deployment",
    "Job": "Model and run",
}


def format_setting_row(name):
    field = Job.model_fields[name]
    assert field.description, f"{name} needs a docstring"
    description = " ".join(field.description.split())
    literals = (
        annotation
        for annotation in _iter_annotation_types(field.annotation)
        if get_origin(annotation) is Literal
    )
    if choices := [f"`{choice}`" for annotation in literals for choice in get_args(annotation)]:
        description += f" One of {', '.join(choices)}."
    default = "" if field.default in (None, ()) else json.dumps(field.default).strip('"')
    description = description.replace("|", "\\|").replace("*", "\\*")
    return f"| `{name}` | {default and f'`{default}`'} | {description} |\n"


def format_limits():
    exceptions = "".join(
        f"| Items in {', '.join(f'`{name}`' for name in names)} | {limit:,} |\n"
        for limit, names in groupby(limits.ITEM_LIMITS, limits.ITEM_LIMITS.get)
    )
    return f"""
## Limits

These hold for every setting, whether it comes from a file, Python, a flag or the hub's API.

| What | At most |
| --- | --- |
| A `job.toml`, `skerry.toml` or `policy.toml` | {limits.MAX_FILE_BYTES >> 20} MiB |
| Levels of nesting | {limits.MAX_DEPTH} |
| Characters in a name, path or other item | {limits.MAX_ITEM_LENGTH:,} |
| Digits in a whole number | {limits.MAX_DIGITS} |
{exceptions}| Items in any other list, or in a text joined by commas | {limits.MAX_ITEMS:,} |
| Values in all settings together | {limits.MAX_TOTAL_VALUES:,} |
| Characters in all settings together | {limits.MAX_TOTAL_CHARACTERS:,} |
| A model's code | {MAX_CODE_BYTES >> 10} KiB |
| A job sent to a hub, as JSON | {MAX_MESSAGE_BYTES >> 20} MiB |
"""


def render_settings_page():
    # A setting with no repr is filled in by Skerry.
    groups_by_setting = {
        name: group
        for name, group in _get_declaring_classes(Job).items()
        if Job.model_fields[name].repr
    }
    parts = [PAGE_HEADER]
    for group, names in groupby(groups_by_setting, groups_by_setting.get):
        parts.append(f"\n## {SECTION_TITLES.get(group.__name__, group.__name__)}\n\n")
        parts += [
            "| Setting | Default | Meaning |\n| --- | --- | --- |\n",
            *map(format_setting_row, names),
        ]
    return "".join([*parts, format_limits()])


if __name__ == "__main__":
    PAGE_PATH.write_text(render_settings_page())
