"""The specification from which every owner builds the same network."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from skerry.config import Job
from skerry.config.model_registry import get_model_spec
from skerry.datasets.example_schema import ExampleSchema
from skerry.federation import OwnerContext
from skerry.models import get_estimator_class
from skerry.training.engine import TrainingEngine
from skerry.training.requests import EngineSpec

# All owners in a process use one engine, and so one copy of any frozen weights.
_ENGINES: WeakValueDictionary[str, TrainingEngine] = WeakValueDictionary()


class NetworkSpec(EngineSpec, id="networks.network_spec"):
    json_text: str
    """The model's name, job and schema. As one string it is fast to pack and is a cache key."""

    @classmethod
    def from_job(cls, model_name: str, job: Job, schema: ExampleSchema) -> NetworkSpec:
        # Omit the parts of the schema that the model does not read, which are most of its size.
        schema = replace(schema, baselines=())
        if get_model_spec(model_name).input_format == "windows":
            schema = replace(schema, features=(), sources=())
        else:
            schema = replace(schema, window=None)
        settings = job.model_dump(mode="json", exclude={"data", "out"}, exclude_defaults=True)
        fields = {"model": model_name, "job": settings, "schema": asdict(schema)}
        return cls(json_text=json.dumps(fields))

    def get_engine(self, owner: OwnerContext) -> TrainingEngine:
        return owner.get_or_compute(
            f"engine:{self.json_text}", lambda: self.get_or_create_engine(self.create_engine)
        )

    def get_or_create_engine(self, create_engine: Callable[[], TrainingEngine]) -> TrainingEngine:
        """Return this process's engine for the spec, calling `create_engine` if there is none."""
        if (engine := _ENGINES.get(self.json_text)) is None:
            engine = _ENGINES[self.json_text] = create_engine()
        return _retain_engine(engine)

    def create_engine(self) -> TrainingEngine:
        fields = json.loads(self.json_text)
        schema = TypeAdapter(ExampleSchema).validate_python(fields["schema"])
        network: Any = get_estimator_class(fields["model"])(Job.of(**fields["job"]), schema)
        return network.create_engine()


@lru_cache(2)
def _retain_engine(engine: TrainingEngine) -> TrainingEngine:
    """Keep recent engines alive, so that a network that a run fits many times is traced once."""
    return engine
