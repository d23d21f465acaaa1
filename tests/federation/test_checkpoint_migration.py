"""Checkpoints of format 1 are discarded, unless restarting would spend a privacy budget twice."""

import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest
from deployment.rig import DEFAULT_JOB

from skerry.federation import CheckpointStore
from skerry.node.policy import PolicyViolationError
from skerry.node.reply_log import ReplyLog


@pytest.fixture
def database_path(tmp_path):
    path = tmp_path / "checkpoints.db"
    CheckpointStore(path, durable=True).put({"answer:#1": {"question": "00"}})
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 1")
    return path


def test_format_1_is_discarded_and_the_store_is_usable(database_path):
    checkpoints = CheckpointStore(database_path, durable=True)
    assert checkpoints.get_by_prefix("") == {}
    checkpoints.put({"key": 1})
    assert CheckpointStore(database_path).get_by_prefix("") == {"key": 1}


def test_a_node_rejects_an_unfinished_private_job_of_format_1(database_path):
    job = DEFAULT_JOB.replace(model="mlp", privacy="owner", epsilon=8, rounds=2)
    content = database_path.read_bytes()
    # The second attempt would succeed if the first had discarded the database.
    for _ in range(2):
        with pytest.raises(PolicyViolationError, match="would exceed its epsilon"):
            ReplyLog(database_path.parent, "a", Mock(), Mock(), job, Mock(), Mock())
    assert database_path.read_bytes() == content
