"""Statements on many rows: writes without SQLAlchemy's per-row overhead, and batches that are bounded in bytes.

PostgreSQL receives one array per column. SQLite has no arrays and no network round trips, so it uses `executemany`.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from outgate_review.db.database import Transaction

Rows = Sequence[tuple[Any, ...]]


class BulkInsert:
    """Inserts rows that have one value for each of `names`."""

    def __init__(self, table: sa.Table, *names: str) -> None:
        self._sqlite_statement = f"INSERT INTO {table.name} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
        self._postgres_statement: sa.Executable = table.insert().from_select(
            names, sa.select(_unnest_parameters(table, names))
        )

    async def run(self, tx: Transaction, rows: Rows) -> None:
        await _execute_statement(tx, self._sqlite_statement, self._postgres_statement, rows)


class BulkUpdate:
    """Updates rows, each given as the values of `names` followed by its primary key. Keys must be unique."""

    def __init__(self, table: sa.Table, *names: str) -> None:
        [key] = table.primary_key
        parameters = _unnest_parameters(table, (*names, key.name)).c
        self._sqlite_statement = (
            f"UPDATE {table.name} SET {', '.join(f'{name} = ?' for name in names)} WHERE {key.name} = ?"
        )
        self._postgres_statement = (
            table.update().where(key == parameters[key.name]).values({name: parameters[name] for name in names})
        )

    async def run(self, tx: Transaction, rows: Rows) -> None:
        await _execute_statement(tx, self._sqlite_statement, self._postgres_statement, rows)


def build_in_clause(tx: Transaction, column: sa.Column[str], values: Collection[str]) -> sa.ColumnElement[bool]:
    """Like `in_`, but PostgreSQL prepares one statement for any number of values."""
    return column.in_(values) if tx.is_sqlite else column == sa.any_(sa.literal(list(values), ARRAY(sa.Text)))


async def limit_bytes[Q: sa.Select[Any]](
    tx: Transaction, query: Q, column: sa.Column[bytes], max_bytes: int, max_rows: int
) -> tuple[Q, bool]:
    """Limit the ordered `query` to `max_rows`, and to the row at which the sizes of `column` reach `max_bytes`.

    Also return whether rows were omitted.
    """
    sizes = await tx.fetch_rows(query.with_only_columns(sa.func.length(column)).limit(max_rows + 1))
    totals = accumulate((size for (size,) in sizes), initial=0)
    row_count = min(sum(total < max_bytes for total in totals), len(sizes), max_rows)
    return query.limit(row_count), row_count < len(sizes)


def _unnest_parameters(table: sa.Table, names: Sequence[str]) -> sa.TableValuedAlias:
    arrays = (
        sa.bindparam(f"c{index}", type_=ARRAY(table.c[name].type, dimensions=1)) for index, name in enumerate(names)
    )
    return sa.func.unnest(*arrays).table_valued(*names).render_derived()


async def _execute_statement(
    tx: Transaction, sqlite_statement: str, postgres_statement: sa.Executable, rows: Rows
) -> None:
    if tx.is_sqlite:
        await tx.connection.exec_driver_sql(sqlite_statement, list(rows))
    else:
        await tx.execute(
            postgres_statement, {f"c{index}": column for index, column in enumerate(zip(*rows, strict=True))}
        )
