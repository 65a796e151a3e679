"""Add the number of bytes stored for each session."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("bytes", sa.BigInteger(), nullable=False, server_default="0"))
    size = "SELECT coalesce(sum(length(frames) + 256), 0) FROM records WHERE records.session = sessions.id"
    op.execute(f"UPDATE sessions SET bytes = ({size})")
