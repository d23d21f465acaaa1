"""The id of the hub that owns the database, and the authority that its members pinned."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "identity",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("authority", sa.String, nullable=False),
    )
