"""Index records in pages of bounded size, and make pruning resumable.

The search index is rebuilt in the background, since an old block can be too large to load.
"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    # Overwriting the old index, which is encrypted, would need as much free space again for SQLite's log.
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    if is_sqlite:
        op.execute("PRAGMA secure_delete=OFF")
    op.execute("DELETE FROM blocks" if is_sqlite else "TRUNCATE blocks")
    if is_sqlite:
        op.execute("PRAGMA secure_delete=ON")
    op.add_column("blocks", sa.Column("last", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("blocks", sa.Column("secret", sa.LargeBinary()))
    op.add_column("sessions", sa.Column("pruning_until", sa.BigInteger()))
    op.add_column("sessions", sa.Column("last_linked", sa.Double()))
    is_pruned = "EXISTS (SELECT 1 FROM chains WHERE number = sessions.chain AND pruned)"
    op.execute(f"UPDATE sessions SET indexed = 0 WHERE NOT {is_pruned}")
    # Finish the deletions that were interrupted.
    has_records = "EXISTS (SELECT 1 FROM records WHERE session = sessions.id)"
    op.execute(f"UPDATE sessions SET pruning_until = stored WHERE {is_pruned} AND {has_records}")
