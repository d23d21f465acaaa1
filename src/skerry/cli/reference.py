"""skerry reference."""

from skerry.cli.members import HubOption
from skerry.client.hub_client import Client
from skerry.errors import format_list
from skerry.protocol.messages import sanitize_text


def list_reference_checks(*, hub: HubOption) -> None:
    """Print the findings of each run of a reference job, newest first."""
    checks = Client(hub).reference()
    for check in checks:
        flagged = [
            f"{owner}: {finding}"
            for owner, finding in check.findings.items()
            if finding != "steady"
        ]
        summary = "; ".join(flagged) or ("all steady" if check.findings else "not checked")
        timestamp = f"{check.time.astimezone():%Y-%m-%d %H:%M}"
        targets = format_list(check.target)
        line = f"{check.run}  {timestamp}  {targets}: {summary} ({check.status}) {check.reason}"
        print(sanitize_text(line).rstrip())
    if not checks:
        print('There is no reference job. Submit a forecast with reference = "1d".')
