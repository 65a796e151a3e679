"""Let a repeat of a deferred request find its card and its response from any pod."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "draft_keys",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("approval", sa.Text(), nullable=False),
        sa.Column("result", sa.LargeBinary()),
        sa.Column("drop_at", sa.Double(), nullable=False),
    )
    op.create_index("ix_draft_keys_approval", "draft_keys", ["approval"])
    op.create_index("ix_draft_keys_drop_at", "draft_keys", ["drop_at"])
