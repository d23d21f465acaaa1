"""An owner's unshared columns, which only its own models read."""

from dataclasses import field

from skerry.config import Job
from skerry.config.disclosure import ALL_OTHER_COLUMNS
from skerry.data import names
from skerry.data.table import Table, describe_unit
from skerry.storage.records import Record
from skerry.tasks import get_task_capabilities
from skerry.tasks.base import AnyOwnerDataset


class PersonalInputs(Record, id="inference.personal_inputs"):
    """The names that one owner adds to the job's settings of the same names."""

    inputs: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    directions: tuple[str, ...] = ()
    units: dict[str, str] = field(default_factory=dict)
    """As in `DataConventions`."""

    def extend_job(self, job: Job) -> Job:
        if not self.inputs:
            return job
        conventions = job.conventions
        return job.replace(
            conventions=conventions and conventions.replace(units=self.units | conventions.units),
            **{
                name: list(dict.fromkeys([*(getattr(job, name) or ()), *getattr(self, name)]))
                for name in ("inputs", "categories", "directions")
            },
        )

    def extend_dataset(self, dataset: AnyOwnerDataset) -> AnyOwnerDataset:
        """Return the same rows in the same splits, with these inputs added."""
        job = self.extend_job(dataset.job)
        return dataset if job.inputs == dataset.job.inputs else dataset.with_inputs(job)


NO_PERSONAL_INPUTS = PersonalInputs()


def select_personal_inputs(job: Job, table: Table | None) -> PersonalInputs:
    """Return the columns of an owner's `table` that the job's `personal_inputs` selects."""
    capabilities = get_task_capabilities(job)
    if not (job.personal_inputs and table and capabilities.supports_personal_inputs):
        return NO_PERSONAL_INPUTS
    candidates = list(table.column_types)
    if ALL_OTHER_COLUMNS not in job.personal_inputs:
        candidates = names.find_existing_columns(job.personal_inputs, candidates)
    structural = [*job.ignore, *job.time, job.owner or "", job.site or ""]
    unavailable = {*job.target, *(job.inputs or ()), *job.excluded_targets}
    unavailable.update(names.find_existing_columns(structural, table.column_types))
    unavailable.update(table.list_empty_columns())
    accepts_text = not capabilities.is_timed
    column_types = {
        name: table.column_types[name]
        for name in candidates
        if name not in unavailable and (accepts_text or table.column_types[name] != "text")
    }
    return PersonalInputs(
        inputs=tuple(column_types),
        categories=tuple(name for name in column_types if column_types[name] == "text"),
        directions=tuple(name for name in column_types if column_types[name] == "direction"),
        units={name: describe_unit(table.units.get(name, "")) or "" for name in column_types},
    )
