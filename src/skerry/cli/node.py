"""skerry node and skerry approve."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from skerry.cli.logs import log_to_stderr
from skerry.client.profile import Profile
from skerry.config import Job
from skerry.errors import SkerryError, format_list
from skerry.node import approvals
from skerry.node.agent import run_node_agent
from skerry.node.policy import Policy
from skerry.protocol.jobs import serialize_job
from skerry.protocol.messages import sanitize_text
from skerry.sandbox import images
from skerry.training.accounting import PrivacySpent

_PolicyOptions = Annotated[
    Policy | None, Parameter(name="*", consume_multiple=True, negative_iterable=())
]


def start_node(
    directory: Path, /, *, invite: str | None = None, policy: _PolicyOptions = None
) -> None:
    """Start an owner's node. Its policy is saved, so later starts need only DIRECTORY.

    Parameters
    ----------
    directory
        The node's state directory, with its keys, policy, audit log and results.
    invite
        The output of `skerry invite`, for the first start.
    """
    log_to_stderr()
    run_node_agent(directory, invite, **(policy.model_dump(exclude_unset=True) if policy else {}))


def review_jobs(
    directory: Path, run: str | None = None, /, *, yes: bool = False, no: bool = False
) -> None:
    """Review the jobs waiting at a node.

    Parameters
    ----------
    directory
        The node's directory.
    run
        Review only this run.
    yes
        Approve without asking. If several jobs wait, name the run.
    no
        Decline without asking.
    """
    owner_name = Profile.load(directory).name
    requests = [
        request
        for request in approvals.list_pending_requests(directory)
        if run in (None, request.run)
    ]
    if run and not requests:
        raise SkerryError(f"No run {run} is waiting at this node.")
    if yes and no:
        raise SkerryError("Give either --yes or --no.")
    if yes and len(requests) > 1:
        raise SkerryError(
            f"Name the run to approve: {format_list(request.run for request in requests)}."
        )
    if not requests:
        print("No job is waiting.")
    for request in requests:
        print("\n".join(map(sanitize_text, _format_approval_request(request, owner_name))))
        if request.privacy:
            print(
                _format_privacy_budget(request.privacy, approvals.list_approved_requests(directory))
            )
        answer = "y" if yes else "n" if no else _prompt_for_decision()
        if answer:
            request.record_decision(directory, answer == "y")
        print({"y": "Approved.", "n": "Declined.", "": "Left waiting."}[answer])


def _format_privacy_budget(
    privacy: PrivacySpent, approved_requests: list[approvals.ApprovalRequest]
) -> str:
    budgets = [entry.privacy for entry in approved_requests if entry.privacy]
    return (
        "It spends up to epsilon {epsilon:.3g} and delta {delta:.3g} for one {unit}. ".format(
            **privacy
        )
        + f"You have approved {len(budgets)} private jobs before, whose epsilons add up to "
        f"{sum(entry['epsilon'] for entry in budgets):.3g}, "
        f"and {len(approved_requests) - len(budgets)} others."
    )


def _prompt_for_decision() -> str:
    try:
        answer = input("Approve? [y]es, [n]o, or Enter to decide later: ").strip().lower()
    except EOFError:
        answer = ""
    return answer[0] if answer in ("y", "yes", "n", "no") else ""


def _format_code_listing(job: Job) -> Iterator[str]:
    for name, text in job.code.items():
        yield f"The file {name}:"
        # Split at every line ending that Python accepts, so no code can appear inside a comment.
        for number, line in enumerate(re.split(r"\r\n?|\n", text.rstrip()), 1):
            yield f"  {number:4} | {line.expandtabs()}"
    if job.image_digest:
        archive_path = images.get_archive_path(job.image_digest)
        yield f"Its code is a container image. To look inside, open {archive_path}"
    if job.has_custom_code:
        yield (
            f"Its sandbox may take {job.sandbox_memory_gb:g} GB of memory, "
            f"{job.sandbox_scratch_gb:g} GB of scratch, {job.sandbox_cores} of your cores and "
            f"{job.sandbox_seconds:g} s for each call."
        )


def _format_approval_request(request: approvals.ApprovalRequest, owner_name: str) -> list[str]:
    proposal, defaults = request.terms, serialize_job(Job(), defaults=True)
    hidden_keys = ("code", "domain", "conventions", "nwp_directions", "nwp_units")
    settings = {key: value for key, value in proposal.job.items() if key not in hidden_keys}
    return [
        f"Run {request.run}, from {proposal.author}",
        f"Hash: {proposal.hash}",
        "Owners, with the start of each one's key:",
        *(
            f"  {owner} {key[:16]}{' (you)' * (owner == owner_name)}"
            for owner, key in proposal.owners.items()
        ),
        "Settings that differ from the defaults:",
        *(f"  {key} = {value}" for key, value in settings.items() if value != defaults.get(key)),
        *_format_code_listing(Job.of(**proposal.job)),
        "What leaves this node, masked in a secure sum unless a warning below says otherwise:",
        *(f"  {disclosure}" for disclosure in request.leaves),
        f"The model and the mean scores go to {proposal.author}, the hub's admin and these owners.",
        *(f"Take care: {concern}" for concern in request.concerns),
    ]
