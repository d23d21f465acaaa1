"""Stable ids for steps and record types, so that no module path is sent or stored.

An id is `namespace.name`. Definitions register themselves when their module is imported.
"""

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pkgutil import walk_packages

NAMESPACE_MODULES = {
    "blend": "skerry.models.blend",
    "by_lead": "skerry.models.by_lead",
    "custom": "skerry.models.custom",
    "data": "skerry.data.table",
    "datasets": "skerry.datasets",
    "drift": "skerry.pipeline.drift",
    "ensemble": "skerry.models.ensemble",
    "evaluation": "skerry.evaluation",
    "federation": "skerry.federation",
    "forecast": "skerry.tasks.forecast",
    "grid": "skerry.tasks.grid",
    "grid_networks": "skerry.models.grids",
    "impute": "skerry.tasks.impute",
    "inference": "skerry.inference",
    "linear": "skerry.models.linear",
    "logistic": "skerry.models.logistic",
    "models": "skerry.models",
    "networks": "skerry.models.networks",
    "per_target": "skerry.models.per_target",
    "pipeline": "skerry.pipeline",
    "protocol": "skerry.protocol",
    "report": "skerry.report",
    "tables": "skerry.tasks.tables",
    "tasks": "skerry.tasks",
    "training": "skerry.training",
    "trees": "skerry.models.trees",
    "units": "skerry.tasks.unit_checks",
}
"""Where to look for an id that is not registered yet. No other code is ever imported for one.

A new model or task can use `models` or `tasks`. A narrower namespace only saves imports.
"""


class Registry[T]:
    def __init__(self) -> None:
        self._entries: dict[str, T] = {}

    def register(self, id: str, entry: T) -> None:
        self._entries[id] = entry

    def find_entry(self, id: str) -> T | None:
        """Return the entry, importing its namespace's modules until one registers it."""
        if id not in self._entries and (root := NAMESPACE_MODULES.get(id.partition(".")[0])):
            for _ in _import_modules(root):
                if id in self._entries:
                    break
        return self._entries.get(id)


def _import_modules(root: str) -> Iterator[None]:
    # A module whose optional dependency is missing cannot define anything that is usable here.
    with suppress(ImportError):
        package = import_module(root)
        yield
        for module in walk_packages(getattr(package, "__path__", []), f"{root}."):
            with suppress(ImportError):
                import_module(module.name)
            yield
