"""A PostgreSQL rule."""

from typing import Annotated, Literal

from msgspec import Meta, field

from outgate.model.base import Name, doc
from outgate.model.http import UpstreamCA
from outgate.model.rule import RuleSpec

StatementKind = Literal["select", "insert", "update", "delete", "truncate", "create", "alter", "drop", "call"]


class PostgresRule(RuleSpec, frozen=True, kw_only=True):
    databases: Annotated[tuple[str, ...], doc("Databases, by name. Default on a deny rule: all.")] = ()
    credential: Annotated[Name | None, doc("The user name and password that the sidecar logs in with.")] = None
    tls: Annotated[bool, doc("Connect to the server with TLS, and verify its certificate.")] = True
    upstream_ca: Annotated[UpstreamCA | None, doc("Trust these CAs instead of the public ones.")] = field(
        default=None, name="upstreamCA"
    )
    statements: Annotated[
        tuple[StatementKind, ...], doc("Kinds of statement, at every depth. Default on a deny rule: all.")
    ] = ()
    tables: Annotated[
        tuple[str, ...], doc("Tables and views, as schema.table or schema.*. Default on a deny rule: all.")
    ] = ()
    functions: Annotated[
        tuple[str, ...], doc("Functions and procedures besides the harmless built-in ones, as schema.name.")
    ] = ()
    deny_columns: Annotated[
        tuple[str, ...], doc("Columns that no statement may use, as schema.table.column. They bind later rules too.")
    ] = ()
    max_rows: Annotated[
        Annotated[int, Meta(ge=1, le=2**31 - 2)] | None, doc("A statement or cursor that returns more rows fails.")
    ] = None
    settings: Annotated[
        dict[str, str], doc('Custom settings for each statement, such as app.tenant: "{task.tenant}".')
    ] = {}  # noqa: RUF012
    guard: Annotated[
        tuple[str, ...], doc("Columns, as schema.table.column, whose written or selected values must be vouched for.")
    ] = ()
    vouches: Annotated[tuple[str, ...], doc("Columns, as schema.table.column, whose returned values are trusted.")] = ()
    vouches_always: Annotated[bool, doc("Vouch even if a value that is not vouched for selected the rows.")] = False
    owner: Annotated[
        tuple[str, ...], doc("Columns, as schema.table.column, that say whose sensitive record a row of that table is.")
    ] = ()
