"""Add the shared state of tasks, their holders' leases, shared budgets, and the task of an approval."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    def create_expiring_table(name: str, *columns: sa.schema.SchemaItem) -> None:
        key = sa.Column("id", sa.Text(), primary_key=True)
        op.create_table(name, key, *columns, sa.Column("drop_at", sa.Double(), nullable=False))
        op.create_index(f"ix_{name}_drop_at", name, ["drop_at"])

    create_expiring_table(
        "tasks",
        sa.Column("workload", sa.Text(), nullable=False),
        sa.Column("record", sa.Text(), nullable=False),
        sa.Column("entries", sa.LargeBinary()),
    )
    create_expiring_table("task_leases")
    create_expiring_table("budgets", sa.Column("counts", sa.Text(), nullable=False))
    op.add_column("approvals", sa.Column("task", sa.Text(), nullable=False, server_default=""))
