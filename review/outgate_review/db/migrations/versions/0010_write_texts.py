"""Store the text of writes to stores, and index cards by the time of their answer."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_index("ix_approvals_settled", "approvals", ["settled"])
    op.create_table(
        "write_texts",
        sa.Column("store", sa.Text(), primary_key=True),
        sa.Column("number", sa.BigInteger(), primary_key=True),
        sa.Column("drop_at", sa.Double(), nullable=False),
        sa.Column("encrypted", sa.LargeBinary(), nullable=False),
    )
    op.create_index("ix_write_texts_drop_at", "write_texts", ["drop_at"])
