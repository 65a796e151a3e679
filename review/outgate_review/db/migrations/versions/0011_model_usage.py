"""Add the tokens and cost of sessions' model calls."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    counts = ("hour", "calls", "input", "output", "cached", "reasoning", "microdollars", "unpriced")
    op.create_table(
        "model_usage",
        sa.Column("id", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("session", "namespace", "policy", "model")),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in counts),
        sa.Column("drop_at", sa.Double(), nullable=False),
    )
    for name in ("session", "hour", "drop_at"):
        op.create_index(f"ix_model_usage_{name}", "model_usage", [name])
