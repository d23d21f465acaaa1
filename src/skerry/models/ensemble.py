"""The ensemble: each owner fits a local model, and predictions are averaged by row count."""

import hashlib
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.datasets.example_refs import ExamplesRef, create_single_owner_federation, get_examples
from skerry.datasets.example_schema import ExampleSchema
from skerry.datasets.examples import Examples
from skerry.errors import SkerryError
from skerry.federation import Federation, OwnerContext, step
from skerry.models import create_estimator
from skerry.models.base import Estimator, FittedModel
from skerry.models.schema_encoding import decode_schema, encode_schema
from skerry.storage.records import Record
from skerry.storage.serialization import Arrays, JsonObject, pack_state, unpack_state


class EnsembleModel(FittedModel, id="ensemble.model"):
    members: dict[str, FittedModel]
    """The local model of each owner that has training rows."""
    row_counts: dict[str, int]
    """By owner, the number of rows that its member was fitted on."""


class LocalFitRequest(Record, id="ensemble.local_fit_request"):
    job_settings: JsonObject
    """The job of the member estimator."""
    schema: JsonObject
    examples: ExamplesRef
    is_refit: bool


class Ensemble(Estimator[EnsembleModel]):
    def __init__(self, job: Job, shape: ExampleSchema, member_estimator: Estimator[Any]) -> None:
        super().__init__(job, shape)
        self._member_estimator = member_estimator

    @classmethod
    def requires_individual_replies(cls, job: Job) -> bool:
        return True

    def fit(
        self, federation: Federation, examples: ExamplesRef, scored: EnsembleModel | None = None
    ) -> EnsembleModel:
        request = LocalFitRequest(
            job_settings=self._member_estimator.job.model_dump(
                mode="json", exclude_unset=True, exclude={"data", "out"}
            ),
            schema=encode_schema(self.shape),
            examples=examples,
            is_refit=scored is not None,
        )
        key = "ensemble-refit" if request.is_refit else "ensemble"
        return federation.run_once(key, lambda: _gather_local_models(federation, request))

    def predict(self, model: EnsembleModel, examples: Examples) -> np.ndarray:
        predicted = np.zeros((len(examples), self.shape.outputs))
        total_row_count = sum(model.row_counts.values())
        for owner, member in model.members.items():
            weight = model.row_counts[owner] / total_row_count
            predicted += weight * self._member_estimator.predict(member, examples)
        return predicted.astype(np.float32)


def _gather_local_models(federation: Federation, request: LocalFitRequest) -> EnsembleModel:
    counts = federation.gather(fit_local_model, {"request": request})
    # Models differ in size, but all replies to one call must have the same shape.
    padded_size = max(int(reply["byte_count"]) for reply in counts.values())
    replies = federation.gather(send_local_model, {"request": request, "padded_size": padded_size})
    members, row_counts = {}, {}
    for owner, reply in replies.items():
        if counts[owner]["row_count"] > 0:
            packed_model = reply["model"][: counts[owner]["byte_count"]].tobytes()
            members[owner] = _unpack_local_model(owner, packed_model)
            row_counts[owner] = int(counts[owner]["row_count"])
    parameter_count = sum(member.parameter_count for member in members.values())
    return EnsembleModel(members=members, row_counts=row_counts, parameter_count=parameter_count)


def _unpack_local_model(owner: str, packed_model: bytes) -> FittedModel:
    try:
        model = unpack_state(packed_model).get("model")
    except ValueError as error:
        raise SkerryError(f"The model from {owner} is damaged: {error}.") from None
    if not isinstance(model, FittedModel):
        raise SkerryError(f"The model from {owner} is damaged: it is not a fitted model.")
    return model


@step(id="ensemble.fit_local_model", discloses="its number of rows and the size of its own model")
def fit_local_model(owner: OwnerContext, request: LocalFitRequest) -> dict[str, int]:
    packed_model = _fit_and_pack_local_model(owner, request)
    row_count = len(get_examples(owner, request.examples)) if packed_model else 0
    return {"row_count": row_count, "byte_count": len(packed_model)}


@step(id="ensemble.send_local_model", discloses="a model fitted on its own rows")
def send_local_model(owner: OwnerContext, request: LocalFitRequest, padded_size: int) -> Arrays:
    packed_model = _fit_and_pack_local_model(owner, request)
    return {"model": np.frombuffer(packed_model.ljust(padded_size, b"\0"), np.uint8)}


def _fit_and_pack_local_model(owner: OwnerContext, request: LocalFitRequest) -> bytes:
    """Return the packed model, or b"" without training rows. It is fitted once per preprocessor."""
    training = request.examples.with_split("train")
    if not len(get_examples(owner, training)):
        return b""
    estimator = create_estimator(Job.of(**request.job_settings), decode_schema(request.schema))
    identity = pack_state({"preprocessor": owner.memory.get("preprocessor"), "examples": training})
    digest = hashlib.sha256(identity).hexdigest()[:16]
    federation = create_single_owner_federation(owner, f"ensemble {digest}")
    model = scored = federation.run_once("fit", lambda: estimator.fit(federation, training))
    if request.is_refit:
        model = federation.run_once(
            "refit", lambda: estimator.fit(federation, request.examples, scored)
        )
    return pack_state({"model": model})
