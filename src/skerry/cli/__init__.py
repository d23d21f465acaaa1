"""The command line. A command's module loads only when it is used."""

import sys

from cyclopts import App

from skerry.cli.stdout import handle_closed_stdout
from skerry.errors import SkerryError

COMMANDS = {
    "demo": ("run:run_demo", "Run a forecast on bundled weather data, and write its report."),
    "inspect": ("inspect:inspect_data", "Show what was read from files, and what was assumed."),
    "run": ("run:run_job", "Train across owners on this machine, and tell each if it helped."),
    "compare": (
        "compare:compare_variants",
        "Train variants of a job, and rank them on validation.",
    ),
    "predict": ("predict:write_predictions", "Predict new data with a finished run."),
    "serve": ("serve:serve_model", "Serve a finished run's model over HTTP."),
    "aqi": ("aqi:add_aqi_columns", "Add the air-quality index to a file."),
    "hub": ("hub:start_hub", "Start a hub, which coordinates runs across organisations."),
    "invite": ("members:invite_member", "Print an invite to a hub."),
    "node": ("node:start_node", "Start an owner's node."),
    "approve": ("node:review_jobs", "Review the jobs waiting at a node."),
    "login": ("members:create_profile", "Create a profile for an analyst or outsider."),
    "submit": ("submit:submit_job", "Run a job across a hub's nodes."),
    "runs": ("submit:list_runs", "List your runs on a hub."),
    "watch": ("submit:watch_run", "Follow a run on a hub, and save its result."),
    "cancel": ("submit:cancel_run", "Cancel a run on a hub."),
    "resume": ("submit:resume_run", "Resume a paused run."),
    "models": ("models:models_app", "List, promote, retire and share a hub's models."),
    "competitions": ("models:competitions_app", "List, open and enter competitions on a hub."),
    "signin": ("models:print_signin_code", "Print a code for a hub's web pages."),
    "reference": (
        "reference:list_reference_checks",
        "Show which owners a reference job has flagged.",
    ),
    "members": ("members:list_members", "List a hub's members."),
    "revoke": ("members:revoke_member", "Revoke a member's access to a hub."),
    "audit": ("members:print_audit_log", "Print a hub's audit log."),
}

app = App(
    name="skerry",
    help="Federated learning for environmental data.",
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)
for _order, (_name, (_import_path, _help)) in enumerate(COMMANDS.items()):
    app.command(f"skerry.cli.{_import_path}", name=_name, help=_help, sort_key=_order)


def main() -> None:
    try:
        with handle_closed_stdout():
            app()
    except SkerryError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as interrupt:
        print("Stopped.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        sys.exit(130)
