"""Add approval grants, and deferred requests that another pod can send."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("approvals", sa.Column("sender", sa.Text()))
    op.create_index("ix_approvals_sender", "approvals", ["sender"])
    op.create_table(
        "approval_grants",
        sa.Column("approval", sa.Text(), primary_key=True),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("usable_until", sa.Double(), nullable=False),
        sa.Column("encrypted", sa.LargeBinary(), nullable=False),
    )
    op.create_index("ix_approval_grants_scope", "approval_grants", ["scope"])
    op.create_table(
        "drafts",
        sa.Column("approval", sa.Text(), primary_key=True),
        sa.Column("encrypted", sa.LargeBinary(), nullable=False),
    )
