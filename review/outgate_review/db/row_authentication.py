"""Message authentication codes for rows that grant something, so that write access to the database grants nothing.

The MAC covers a JSON column's stored text, not its decoded value, so it stays valid when a struct gains a field.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import sqlalchemy as sa

from outgate_review.db.database import Transaction
from outgate_review.db.tables import JsonColumn


class RowAuthenticator:
    """Authenticates the columns `names` of `table`, in its column `mac`. Changing `names` requires a migration.

    A query must select `columns` for `verify`. `context` is additional data that the row does not contain.
    """

    def __init__(self, table: sa.Table, *names: str) -> None:
        self._table_name = str(table.name)
        self._covered = [table.c[name] for name in names]
        self.columns = [
            (sa.type_coerce(column, sa.Text) if isinstance(column.type, JsonColumn) else column).label(
                f"signed_{column.name}"
            )
            for column in self._covered
        ]

    def sign(self, tx: Transaction, values: Mapping[str, Any], *context: str) -> dict[str, Any]:
        """Return `values` and their MAC. The statement must write every covered column."""
        stored = [_convert_to_stored(column, values[column.name]) for column in self._covered]
        return {**values, "mac": tx.root_keys.compute_mac(self._table_name, [*stored, *context])}

    def verify(self, tx: Transaction, row: Any, *context: str) -> bool:
        stored = [getattr(row, column.name) for column in self.columns]
        return tx.root_keys.verify_mac(self._table_name, [*stored, *context], row.mac)


def _convert_to_stored(column: sa.Column[Any], value: Any) -> Any:
    """Return `value` as the database returns it."""
    if value is None:
        return None
    if isinstance(column.type, JsonColumn):
        return msgspec.json.encode(value).decode()
    return float(value) if isinstance(column.type, sa.Double) else value
