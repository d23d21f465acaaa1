"""Approval requests: the jobs that await an owner's decision, with disclosures and risks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

import polars as pl

from skerry.config import Job
from skerry.data.input_alignment import match_names
from skerry.data.table import SITE_COLUMN, Table
from skerry.datasets.grid.regions import Region
from skerry.errors import SkerryError, format_list
from skerry.node.job_comparison import SPLIT_SETTINGS, VALUE_SETTINGS, find_changed_settings
from skerry.pipeline import job_resolution
from skerry.protocol.jobs import is_same_reference_job
from skerry.protocol.messages import JobProposal, Message, compute_digest
from skerry.storage.serialization import write_file_atomically
from skerry.tasks.grid import disclosures as grid_disclosures
from skerry.training.accounting import PrivacySpent, compute_privacy_spent

_DISCLOSURES_BY_MODEL = {
    "linear": "sums of products of inputs and targets",
    "trees": "histograms of each input, with the gradients of errors in each bin",
}


class ApprovalRequest(Message):
    format: Literal[1] = 1
    run: str
    task: Literal["describe", "approve"] = "approve"
    """A `describe` task needs approval only if column names could contain data."""
    terms: JobProposal
    leaves: list[str]
    """Descriptions of what the node will send."""
    concerns: list[str]
    privacy: PrivacySpent | None = None
    """A private job's privacy budget."""
    approved: bool | None = None
    differencing_disclosed: bool | None = None
    """Whether a concern says that subtracting sums can single the owner out. None in requests
    that predate the exposure log."""

    @classmethod
    def find_by_run(cls, node_directory: Path, run: str) -> Self | None:
        path = node_directory / "runs" / run / "request.json"
        return cls.load(path) if path.exists() else None

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValueError:
            raise SkerryError(
                f"{path} is damaged, or is from a newer Skerry. Restore it, or upgrade."
            ) from None

    def save(self, node_directory: Path) -> None:
        run_directory = node_directory / "runs" / self.run
        run_directory.mkdir(exist_ok=True)
        write_file_atomically(
            run_directory / "request.json", self.model_dump_json(indent=2).encode()
        )

    def reopen_with_risks(self, risks: str) -> Self:
        """Return the request as undecided, with the risks that the hub has since found."""
        changes = {"concerns": [*self.concerns, risks], "differencing_disclosed": True}
        return self.model_copy(update={**changes, "approved": None})

    def record_decision(self, node_directory: Path, approved: bool) -> None:
        """Save the decision. An approval also sets the owners that a standing approval covers."""
        if (
            approved
            and self.task == "approve"
            and not is_approved_reference_job(node_directory, self.terms)
        ):
            write_file_atomically(
                node_directory / "circle", compute_digest(self.terms.owners).encode()
            )
        self.model_copy(update={"approved": approved}).save(node_directory)


def list_pending_requests(node_directory: Path) -> list[ApprovalRequest]:
    undecided = (request for request in _load_requests(node_directory) if request.approved is None)
    return [
        request for request in undecided if not is_run_closed(node_directory / "runs" / request.run)
    ]


def list_approved_requests(node_directory: Path) -> list[ApprovalRequest]:
    """Return the approved job requests, including those whose runs ended early."""
    return [
        item for item in _load_requests(node_directory) if item.approved and item.task == "approve"
    ]


def is_approved_reference_job(node_directory: Path, proposal: JobProposal) -> bool:
    """Return whether `proposal` is a reference job that the owner approved before."""
    return bool(proposal.job.get("reference")) and any(
        is_same_reference_job(request.terms, proposal)
        for request in list_approved_requests(node_directory)
    )


def _load_requests(node_directory: Path) -> list[ApprovalRequest]:
    paths = sorted(
        node_directory.glob("runs/*/request.json"), key=lambda path: path.stat().st_mtime
    )
    return [ApprovalRequest.load(path) for path in paths]


def is_run_closed(run_directory: Path) -> bool:
    return (run_directory / "closed").exists()


def has_approved_owner_set(node_directory: Path, proposal: JobProposal) -> bool:
    """Return whether `proposal` has the owners of the last approved job, or is the first."""
    digest_path = node_directory / "circle"
    return not digest_path.exists() or digest_path.read_text() == compute_digest(proposal.owners)


def create_job_approval_request(
    node_directory: Path, run: str, proposal: JobProposal, job: Job, table: Table | Region
) -> ApprovalRequest:
    disclosures = [
        "counts of rows, and statistics of each column",
        *(
            _DISCLOSURES_BY_MODEL.get(model, f"changes to the weights of {model}")
            for model in job.model_names
        ),
        *(
            [f"the same sums over its NWP: {format_list(job.nwp_variables)}"]
            * bool(job.nwp_variables)
        ),
        "histograms of errors, scores and verdicts",
    ]
    concerns = [*_list_job_concerns(job, len(proposal.owners))]
    if isinstance(table, Region):
        disclosures[-1:] = grid_disclosures.GRID_DISCLOSURE, "scores and verdicts"
        concerns += grid_disclosures.describe_privacy_risks(job, table)
    else:
        concerns += _list_data_concerns(job, table)
    differencing = list(_list_differencing_concerns(node_directory, proposal, job))
    privacy = None
    if job.privacy:
        privacy = compute_privacy_spent(job)
        disclosures = ["clipped changes to the network's weights, with noise"]
    return ApprovalRequest(
        run=run,
        terms=proposal,
        leaves=disclosures,
        concerns=concerns + differencing,
        privacy=privacy,
        differencing_disclosed=bool(differencing),
    )


def create_column_approval_request(
    run: str, proposal: JobProposal, names: list[str]
) -> ApprovalRequest:
    concern = (
        f"This job reads your files in a way that gives columns named {format_list(names, 1000)}. "
        "These names leave unmasked, so check that they hold no data. The job itself comes later."
    )
    disclosures = ["nothing yet but the names and kinds of columns"]
    return ApprovalRequest(
        run=run, task="describe", terms=proposal, leaves=disclosures, concerns=[concern]
    )


def _list_differencing_concerns(
    node_directory: Path, proposal: JobProposal, job: Job
) -> Iterator[str]:
    if job.reference:
        yield (
            f"It repeats every {job.reference} without asking again, until you start the node "
            "with --no-reference. Each day's mean of the target is summed over owners, and all "
            "of them see whether your data has changed. Comparing two repeats can reveal rows "
            "that only you added in between."
        )
    if job.where or job.event:
        yield "The job filters rows. If only your rows pass, every sum is yours alone."
    if not has_approved_owner_set(node_directory, proposal):
        yield (
            "The owners, or their keys, differ from those of the last job that you approved. "
            "Comparing the two jobs' sums can reveal whoever is in only one."
        )
    earlier = [request for request in list_approved_requests(node_directory) if not request.privacy]
    settings = VALUE_SETTINGS
    if any(request.differencing_disclosed is None for request in earlier):
        settings += SPLIT_SETTINGS  # Those runs left no exposure to compare splits with.
    earlier_jobs = [Job.of(**request.terms.job) for request in earlier]
    if not job.privacy and (changed := find_changed_settings(job, earlier_jobs, settings)):
        yield (
            f"It differs from every job that you approved before in {format_list(changed)}. If "
            "that changes only your cells, subtracting the jobs' sums reveals those cells."
        )


def _list_job_concerns(job: Job, owner_count: int) -> Iterator[str]:
    if job.has_custom_code:
        yield (
            "The job brings its own code, which reads your rows in a sandbox with no network. "
            "It can still hide data in the weights and scores that leave. "
            + ("Clipping and noise limit that." if job.privacy else "This job adds no noise.")
        )
    if job.has_custom_code and job.method in ("ensemble", "round-robin"):
        yield "The model leaves whole, and some kinds, such as nearest neighbours, hold your rows."
    if job_resolution.needs_individual_replies(job):
        yield "The hub sees your own replies, unmasked, and not only their sum."
    if job.download:
        yield "Its author gets the model's weights, which can reveal what they were trained on."
    if owner_count == 2:
        yield "With two owners, the other can subtract its own part from a sum and get yours."
    if job.quorum or job.participation < 1:
        yield "Rounds sum over changing sets of owners, and comparing rounds can hint at your part."
    if job.scaling == "minmax" and not job.privacy:
        yield "The model holds each column's least and greatest value, which may be yours."


def _list_data_concerns(job: Job, table: Table) -> Iterator[str]:
    if job.site_attributes:
        yield (
            f"The job uses the site attributes {format_list(job.site_attributes)}. They are "
            "constant at each site, so the sums can reveal yours, and the sums for a value that "
            "only you have are yours alone."
        )
    sources = match_names(job.nwp_variables, table.nwp.variables if table.nwp else ())
    if missing := [name for name, source in sources.items() if not source]:
        yield (
            f"You have no NWP for {format_list(missing, 5)}. If few other owners lack it, the sums "
            "over rows without it are nearly yours alone. Start the node with --nwp."
        )
    inputs = [name for name in job.inputs or () if name in table.column_types]
    # Trees split on any value; other models have a sum for each category.
    revealing_columns = [
        name for name in inputs if "trees" in job.model_names or table.column_types[name] == "text"
    ]
    unique_counts = table.frame.group_by(SITE_COLUMN).agg(
        pl.col(name).drop_nulls().n_unique() for name in revealing_columns
    )
    if constant_columns := [name for name in revealing_columns if unique_counts[name].max() == 1]:
        yield (
            f"At each of your sites, {format_list(constant_columns)} never changes. If no other "
            "owner has the same value, the sums for that value are yours alone."
        )
