"""Add the lock or revocation that each session's sidecar has acknowledged."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("acknowledged_order", sa.Double()))
