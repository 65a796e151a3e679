"""Store one lock for each user and scope, with the scope of the rights that it was set with."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    rows = op.get_bind().execute(sa.text("SELECT namespace, policy, given FROM locks")).mappings().all()
    op.drop_table("locks")
    locks = op.create_table(
        "locks",
        sa.Column("namespace", sa.Text(), primary_key=True),
        sa.Column("policy", sa.Text(), primary_key=True),
        sa.Column("holder", sa.Text(), primary_key=True),
        sa.Column("given", sa.Text(), nullable=False),
        sa.Column("rights_namespace", sa.Text(), nullable=False),
    )
    op.bulk_insert(
        locks, [{**row, "holder": json.loads(row["given"])["by"], "rights_namespace": row["namespace"]} for row in rows]
    )
