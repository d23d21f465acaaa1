"""skerry models, share, usage and competitions: a hub's trained models."""

import sys
from decimal import Decimal
from pathlib import Path

from cyclopts import App

from skerry.cli import output
from skerry.cli.members import HubOption
from skerry.cli.run import BooleanFlag
from skerry.client.hub_client import Client
from skerry.config import Job
from skerry.errors import format_list
from skerry.protocol.messages import sanitize_text
from skerry.protocol.models import build_usage_table
from skerry.report.templating import format_metric_name, format_number

models_app = App(name="models", help_format="plaintext")
competitions_app = App(name="competitions", help_format="plaintext")


@models_app.default
def list_models(*, hub: HubOption) -> None:
    """List the models that you may call. An asterisk marks the default version."""
    for version in Client(hub).models.versions():
        marker = "*" if version.current else " "
        line = f"{marker} {version.name} {version.version}  {version.condition}  "
        line += f"{version.task} {format_list(version.target)}"
        if version.run:
            line += f", run {version.run} of {format_list(version.owners)}"
            line += f", {format_metric_name(version.metric)} {format_number(version.score)}"
        print(sanitize_text(f"{line}. {version.reason}".rstrip()))


@models_app.command(name="promote")
def promote_version(name: str, version: int, /, *, hub: HubOption) -> None:
    """Make a version the default for requests that specify no version."""
    Client(hub).models.promote(name, version)
    print(f"Calls to {name} now get version {version}.")


@models_app.command(name="rollback")
def roll_back_promotion(name: str, /, *, hub: HubOption) -> None:
    """Undo the last promotion."""
    Client(hub).models.roll_back(name)
    print(f"Calls to {name} get the version that was promoted before.")


@models_app.command(name="retire")
def retire_version(name: str, version: int, /, *, hub: HubOption) -> None:
    """Permanently stop serving a version."""
    Client(hub).models.retire(name, version)
    print(f"Version {version} of {name} is retired.")


@models_app.command(name="release")
def release_version(name: str, version: int, /, *, hub: HubOption) -> None:
    """As an owner, agree to serve a version that was held or taken offline."""
    _print_consent_status(
        Client(hub).models.release(name, version), f"Version {version} of {name} is ready."
    )


@models_app.command(name="key")
def manage_api_key(name: str, /, *, hub: HubOption, void: bool = False) -> None:
    """Print a key that can only call this model. It replaces your previous key.

    Parameters
    ----------
    void
        Revoke your previous key without creating a new one.
    """
    if void:
        Client(hub).models.void_key(name)
    else:
        print(Client(hub).models.new_key(name))


@models_app.command(name="share")
def share_model(
    name: str, member: str, /, *, hub: HubOption, quota: int, price: Decimal = Decimal(0)
) -> None:
    """As an owner, agree to let a member call a model. All its owners must give the same terms.

    Parameters
    ----------
    quota
        Calls in a calendar month.
    price
        The price per call, in any agreed currency. Skerry takes no payments.
    """
    _print_consent_status(
        Client(hub).models.share(name, member, quota, price), f"{member} may call {name}."
    )


@models_app.command(name="unshare")
def unshare_model(name: str, member: str, /, *, hub: HubOption) -> None:
    """Withdraw your consent, which ends the member's access."""
    Client(hub).models.unshare(name, member)
    print(f"{name} is no longer shared with {member}.")


@models_app.command(name="usage")
def export_usage(
    *,
    hub: HubOption,
    month: str | None = None,
    out: Path | None = None,
    overwrite: BooleanFlag = False,
) -> None:
    """Export your own usage, and all usage of your models.

    Parameters
    ----------
    month
        Only this month, as in 2027-01.
    out
        A .csv or .parquet file to write. Without it, CSV goes to standard output.
    overwrite
        Replace --out even if it is not an unmodified output of this command.
    """
    destination = output.validate_destination(out, [], command="models usage", overwrite=overwrite)
    output.write_output(build_usage_table(Client(hub).models.usage(month)), destination)


@competitions_app.default
def list_competitions(*, hub: HubOption) -> None:
    """Show each competition's task, columns and leaderboard."""
    for competition in Client(hub).models.competitions():
        state = (
            f"closed, without {format_list(competition.waiting_for)}"
            if competition.waiting_for
            else "open"
        )
        columns = (
            f"{column} ({column_type})" for column, column_type in competition.columns.items()
        )
        settings = (f"{name} = {value}" for name, value in competition.task.items())
        metric = format_metric_name(competition.metric)
        lines = [
            f"{competition.name}: {state}, {competition.daily} entries a day",
            f"  task: {format_list(settings)}",
            f"  columns: {format_list(columns, 5000)}",
            f"  to beat: {metric} {format_number(competition.baseline)}",
            *(
                f"  {format_number(entry.score):>9}  {entry.author}: {entry.model}, {entry.status}"
                for entry in competition.entries
            ),
        ]
        print(*map(sanitize_text, lines), sep="\n")


@competitions_app.command(name="open")
def open_competition(name: str, /, *, hub: HubOption, daily: int = 5) -> None:
    """As an owner, agree to open a model's task to all members. All its owners must.

    Parameters
    ----------
    daily
        Entries that one member may submit in 24 hours.
    """
    _print_consent_status(Client(hub).models.open(name, daily), f"The competition {name} is open.")


@competitions_app.command(name="close")
def close_competition(name: str, /, *, hub: HubOption) -> None:
    """Withdraw your consent, which closes a competition."""
    Client(hub).models.close(name)
    print(f"The competition {name} is closed.")


@competitions_app.command(name="enter")
def enter_competition(name: str, job: Path, /, *, hub: HubOption) -> None:
    """Enter a competition with a job.toml that holds only a model and its training settings."""
    print(Client(hub).models.enter(name, Job.read(job)))
    print("It runs once the owners approve. `skerry competitions` shows it.", file=sys.stderr)


def print_signin_code(*, hub: HubOption) -> None:
    """Print a code for the hub's web pages. It works once, within five minutes."""
    client = Client(hub)
    print(client.signin())
    print(f"Paste it at {client.url}/signin", file=sys.stderr)


def _print_consent_status(waiting_for: list[str], success_message: str) -> None:
    print(
        sanitize_text(
            f"Noted. It takes {format_list(waiting_for)} to agree too."
            if waiting_for
            else success_message
        )
    )
