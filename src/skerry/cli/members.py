"""skerry invite, login, members, revoke and audit."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from skerry.client.hub_client import Client, join_hub
from skerry.client.profile import Invite
from skerry.errors import SkerryError
from skerry.protocol.messages import sanitize_text

HubOption = Annotated[Path, Parameter(help="The directory of a hub, or of any member's profile.")]


def invite_member(
    name: str,
    /,
    *,
    hub: HubOption,
    role: Literal["owner", "analyst", "outsider"] = "owner",
    hours: float = 72,
) -> None:
    """Print an invite. It works once, so send it privately.

    Parameters
    ----------
    name
        The new member's name.
    role
        An owner runs a node; an analyst submits jobs; an outsider can do neither.
    hours
        Hours until the invite expires.
    """
    print(Client(hub).invite(name, role, hours))


def create_profile(directory: Path, /, *, invite: str) -> None:
    """Create a profile for an analyst or outsider.

    Parameters
    ----------
    directory
        The profile's directory. Other commands take this as --hub.
    invite
        The output of `skerry invite`.
    """
    if Invite.from_string(invite).role == "owner":
        raise SkerryError("That invite is for an owner. Use it with `skerry node`.")
    profile = join_hub(directory, invite)
    print(f"You are {profile.name}, an {profile.role} at {profile.url}. Use --hub {directory}")


def list_members(*, hub: HubOption) -> None:
    """List a hub's members, and which nodes are online."""
    for member in Client(hub).members():
        status = "online" if member.online and member.standing == "joined" else member.standing
        print(sanitize_text(f"{member.role:9} {status:8} {member.name}"))


def revoke_member(name: str, /, *, hub: HubOption) -> None:
    """Revoke a member's credential or invite, and cancel its unfinished runs."""
    Client(hub).revoke(name)
    print(f"{name} is revoked.")


def print_audit_log(*, hub: HubOption) -> None:
    """Print a hub's audit log, as lines of JSON."""
    for event in Client(hub).audit():
        print(event.model_dump_json())
