"""The hub's database, on SQLite and on a real PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from deployment.rig import ThreadedDeployment
from sqlalchemy import MetaData, create_engine, make_url, text

from skerry.errors import SkerryError
from skerry.hub import orm_models
from skerry.hub.database import (
    MAX_OPEN_RUNS,
    ConflictError,
    HubDatabase,
    RunLimitError,
    build_sqlite_url,
)
from skerry.hub.engine import open_engine
from skerry.hub.server import open_hub_server
from skerry.hub.server_config import HubSettings
from skerry.protocol.messages import InviteRequest, JobProposal, JoinRequest, compute_digest

PROPOSAL = JobProposal(author="ann", job={"target": ["PM2.5 \0 µ"]}, owners={"north": "0" * 64})
MEMBER_IDS = {"author_id": "ann", "owner_ids": {"north": "north"}}


@pytest.fixture(scope="session")
def postgres():
    """Yield a factory of empty databases on a temporary server with only a Unix socket."""
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not initdb:
        (pytest.fail if os.environ.get("SKERRY_NEEDS_POSTGRES") else pytest.skip)("no PostgreSQL")
    bin_directory, user = Path(initdb).resolve().parent, "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:

        def run_tool(tool, *args):
            command = [bin_directory / tool, "-D", f"{directory}/data", *args]
            subprocess.run(command, check=True, user=user, cwd=directory, stdout=subprocess.DEVNULL)

        def create_database():
            name = f"hub{next(counter)}"
            with admin.connect() as connection:
                connection.execute(text(f"CREATE DATABASE {name}"))
            return f"postgresql://skerry@/{name}?host={directory}"

        if user:
            shutil.chown(directory, user)
        run_tool("initdb", "-U", "skerry", "-A", "trust", "-E", "UTF8", "--no-sync")
        run_tool("pg_ctl", "start", "-l", "log", "-o", f"-k {directory} -c listen_addresses=")
        url = f"postgresql+psycopg://skerry@/postgres?host={directory}"
        admin, counter = create_engine(url, isolation_level="AUTOCOMMIT"), count()
        yield create_database
        run_tool("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    return (
        build_sqlite_url(tmp_path)
        if request.param == "sqlite"
        else request.getfixturevalue("postgres")()
    )


@pytest.fixture
def store(database):
    store = HubDatabase(database)
    yield store
    store.engine.dispose()


def build_join_request(token):
    return JoinRequest(credential=compute_digest(token), key="0" * 64)


def test_migrations_match_the_orm_models(store):
    with store.engine.connect() as connection:
        assert (
            compare_metadata(MigrationContext.configure(connection), orm_models.Base.metadata) == []
        )


def test_a_newer_database_is_refused(store, database):
    with store.engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SkerryError, match="newer Skerry"):
        HubDatabase(database)


def test_only_one_concurrent_redemption_of_an_invite_succeeds(store):
    def try_redeem_invite(token):
        try:
            store.redeem_invite(invite, build_join_request(token))
        except ConflictError:
            return None
        return token

    invite = store.create_invite("admin", InviteRequest(name="north"))
    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(try_redeem_invite, "abcdefgh"))
    assert try_redeem_invite(winner) == winner
    assert [token for token in "abcdefgh" if store.find_member_by_token(token)] == [winner]


def test_an_invite_expires_and_a_new_one_replaces_it(store, monkeypatch):
    old_invite = store.create_invite("admin", InviteRequest(name="north", hours=1))
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(ConflictError, match="expired"):
        store.redeem_invite(old_invite, build_join_request("a"))
    store.redeem_invite(
        store.create_invite("admin", InviteRequest(name="north")), build_join_request("a")
    )
    assert store.find_member_by_invite(old_invite) is None
    with pytest.raises(ConflictError, match="already joined"):
        store.create_invite("admin", InviteRequest(name="north"))


def test_credentials_and_revocations_persist_across_a_restart(store, database):
    for name in "north", "south":
        invite = store.create_invite("admin", InviteRequest(name=name))
        store.redeem_invite(invite, build_join_request(f"{name}'s token"))
    store.revoke_member("admin", "south")
    for instance in store, HubDatabase(database):
        assert instance.find_member_by_token("north's token").name == "north"
        assert instance.find_member_by_token("south's token") is None
        with pytest.raises(ConflictError):
            instance.redeem_invite(invite, build_join_request("south's token"))


def test_a_member_cannot_take_over_anothers_credential(store):
    store.redeem_invite(
        store.create_invite("admin", InviteRequest(name="north")), build_join_request("a")
    )
    with pytest.raises(ConflictError, match="taken"):
        store.redeem_invite(
            store.create_invite("admin", InviteRequest(name="south")), build_join_request("a")
        )
    assert store.find_member_by_token("a").name == "north"


def test_run_transitions_require_the_expected_status_and_are_logged(store):
    store.add_run("r", PROPOSAL, **MEMBER_IDS)
    store.add_run("r", PROPOSAL, **MEMBER_IDS)
    assert store.transition_run("r", ["checking"], "cancelled", "ann", reason="no\0\x1b[2J")
    assert not store.transition_run("r", ["checking"], "approving")
    assert (store.find_run("r").status, store.find_run("r").proposal) == ("cancelled", PROPOSAL)
    events = [(event.member, event.action, event.subject) for event in store.list_events()]
    assert events == [("ann", "submitted", "r"), ("ann", "cancelled", "r no  [2J")]


def test_a_member_has_a_limit_of_unfinished_runs(store):
    for run in range(MAX_OPEN_RUNS):
        store.add_run(str(run), PROPOSAL, **MEMBER_IDS)
    with pytest.raises(RunLimitError):
        store.add_run("more", PROPOSAL, **MEMBER_IDS)


def test_a_hub_runs_a_job_on_postgres(postgres, tmp_path):
    with ThreadedDeployment(tmp_path, database=postgres()) as rig:
        rig.run_program()
        assert [event.action for event in rig.client.audit()][-2:] == ["running", "done"]
    assert not (tmp_path / "hub" / "hub.db").exists()


def test_a_postgres_database_is_saved_without_its_password_and_serves_one_hub(postgres, tmp_path):
    def start_hub(name, **settings):
        with open_hub_server(tmp_path / name, HubSettings(port=0, **settings)) as server:
            return server.hub.database.engine.url.database

    url = make_url(postgres()).set(password="s3cret").update_query_dict({"sslpassword": "s3cret"})
    database = url.render_as_string(hide_password=False)
    assert start_hub("hub", database=database) == start_hub("hub") == url.database
    files = [path for path in (tmp_path / "hub").iterdir() if path.is_file()]
    assert not any(b"s3cret" in path.read_bytes() for path in files)
    with pytest.raises(SkerryError, match="belongs to another hub") as rejection:
        start_hub("other", database=database)
    assert "s3cret" not in str(rejection.value)
    with pytest.raises(SkerryError, match="missing or empty"):
        start_hub("hub", database=postgres())
    # Release 0.1.0 saved neither settings nor an id.
    for name in "hub.toml", "hub.id":
        (tmp_path / "hub" / name).unlink()
    with pytest.raises(SkerryError, match="missing or empty"):
        start_hub("hub")
    assert not (tmp_path / "hub" / "hub.db").exists()
    assert start_hub("hub", database=database) == url.database
    with open_hub_server(
        tmp_path / "other", HubSettings(port=0, database=database), new_authority=True
    ):
        pass
    with pytest.raises(SkerryError, match="belongs to another hub"):
        start_hub("hub")


def write_released_database(database, rows_by_table):
    config, engine, metadata = Config(), open_engine(database), MetaData()
    config.set_main_option("script_location", "skerry.hub:migrations")
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0002")
        metadata.reflect(connection)
        for table, rows in rows_by_table.items():
            connection.execute(metadata.tables[table].insert(), rows)
    engine.dispose()


def test_the_migration_separates_members_that_reused_a_name(database):
    def list_join_events(month, name, role, actor="admin"):
        return [(month, actor, f"invited as {role}", name), (month, name, "joined", name)]

    share_subject = "temp with ann: 9 calls a month at 1"
    events = [
        *list_join_events(1, "admin", "admin", actor="(hub)"),
        *list_join_events(1, "ann", "analyst"),
        *list_join_events(1, "north", "owner"),
        *list_join_events(1, "south", "owner"),
        (1, "ann", "submitted", "old"),
        (1, "north", "shared", share_subject),
        (1, "north", "released", "temp version 1"),
        (1, "north", "opened a competition", "temp version 1"),
        (2, "(hub)", "revoked", "admin"),
        *list_join_events(2, "admin", "admin", actor="(hub)"),
        (2, "admin", "revoked", "ann"),
        (2, "admin", "revoked", "north"),
        (2, "admin", "invited as outsider", "ann"),
        *list_join_events(2, "ann", "analyst"),
        *list_join_events(2, "north", "owner"),
        (3, "ann", "submitted", "new"),
        (3, "south", "shared", share_subject),
        (3, "north", "opened a competition", "temp version 1"),
    ]
    roles = {"admin": "admin", "ann": "analyst", "north": "owner", "south": "owner"}
    member = {"standing": "joined", "expires": 0, "key": "key"}
    run = {
        "author": "ann",
        "submitted": 0,
        "job": {},
        "status": "done",
        "reason": "",
        "closed": True,
    }
    version = {"name": "temp", "version": 1, "agreed": ["north"]}
    usage = {"name": "temp", "member": "ann", "price": "1", "calls": 1, "rows": 1}
    share = {"name": "temp", "member": "ann", "quota": 9, "price": "1"}
    registration = {"run": "old", "finished": 0, "condition": "held", "reason": "", "promoted": 1}
    write_released_database(
        database,
        {
            "events": [
                {
                    "time": datetime(2026, month, 15, tzinfo=UTC).timestamp(),
                    "member": actor,
                    "action": action,
                    "subject": subject,
                }
                for month, actor, action, subject in events
            ],
            "members": [
                member | {"name": name, "role": role, "credential": name}
                for name, role in roles.items()
            ],
            "runs": [
                run | {"id": "old", "owners": {"north": "old key", "south": "key"}},
                run | {"id": "new", "owners": {"north": "key", "south": "key"}},
                run | {"id": "unlogged", "owners": {"south": "old key"}},
            ],
            "versions": [version | registration | {"scores": {}}],
            "competitions": [version | {"daily": 5}],
            "shares": [share | {"agreed": ["north", "south"]}],
            "usage": [usage | {"month": f"2026-0{month}"} for month in (1, 2, 3)],
            "keys": [{"credential": digest, "name": "temp"} for digest in ("ann", "revoked")],
        },
    )
    store = HubDatabase(database)
    assert [member.id for member in store.list_members()] == ["admin", "ann#2", "north#2", "south"]
    assert {run.id: [run.author_id, *run.owner_ids.values()] for run in store.list_runs()} == {
        "old": ["ann", "north", "south"],
        "new": ["ann#2", "north#2", "south"],
        "unlogged": ["ann", "south#0"],
    }
    shares = {row.member: row.agreed for row in store.list_rows(orm_models.ShareRow)}
    assert shares == {"ann": ["north"], "ann#2": ["south"]}
    assert [row.agreed for row in store.list_rows(orm_models.VersionRow)] == [["north"]]
    assert [row.agreed for row in store.list_rows(orm_models.CompetitionRow)] == [["north#2"]]
    usage_ids = {row.month: row.member for row in store.list_rows(orm_models.UsageRow)}
    assert usage_ids == {"2026-01": "ann", "2026-02": "ann", "2026-03": "ann#2"}
    assert [row.credential for row in store.list_rows(orm_models.KeyRow)] == ["ann"]
    store.engine.dispose()
