"""Reduces SQL text to statements: what each one accesses, and how it changes the state of its connection.

Reference: PostgreSQL / Kinds of statement

| SQL | Counts as |
|---|---|
| `COPY TO STDOUT`, `COPY FROM STDIN` | `select`, `insert` |
| `MERGE`, `ON CONFLICT DO UPDATE` | The kind of each branch |
| `SELECT FOR UPDATE`, `SELECT INTO` | `update`, `create` |
| `EXPLAIN`, `EXECUTE`, `FETCH` | The statement that it runs |
| `(value).name` | A call of `name`, which it can be |

Every rule permits transaction control, `SHOW`, and the harmless settings, functions and catalogue tables in
`core/outgate/protocols/postgres/allowlists.py`. None permits `DO`, `LISTEN`, `NOTIFY`, `LOCK`, `GRANT`, `CASCADE`,
temporary tables, server files, other settings, or definitions of anything but tables, views and indexes.
"""

import re
from enum import Enum, auto
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from outgate.protocols.postgres.allowlists import (
    CATALOGUE_TABLES,
    HARMLESS_SETTINGS,
    PINNED_SETTINGS,
    TASK_SETTING,
    is_setting_permitted,
)
from outgate.protocols.postgres.parser import Node, get_constant, parse_sql
from outgate.protocols.postgres.queries import Access, QueryAnalyzer, Table, create_unsupported_error
from outgate.reasons import ActionRefusedError, Reason

MAX_STATEMENTS = 1000
"""Limit: Statements in one PostgreSQL message. Beyond it, the message is refused with `too-large`."""

_MAX_CACHED_LENGTH = 4096
# Text with no quote, comment or second statement. A number in it is a literal, whose value changes no access.
PLAIN_SQL = re.compile(r"(?:[\w\s,.()=<>*+]|\$\d)*+;?\s*+", re.ASCII)
_INTEGER = re.compile(r"(?<=[ (,=])[0-9]{1,9}(?![\w.])")
_TRANSACTION_SETTINGS = frozenset({"transaction", "session characteristics", "default_transaction_read_only"})


class Command(Enum):
    QUERY = auto()
    COPY_IN = auto()
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SET = auto()
    SET_TASK = auto()
    PREPARE = auto()
    EXECUTE = auto()
    DEALLOCATE = auto()
    DECLARE = auto()
    FETCH = auto()
    CLOSE = auto()
    DISCARD = auto()
    OTHER = auto()


_TRANSACTION_COMMANDS = {
    "BEGIN": Command.BEGIN,
    "START": Command.BEGIN,
    "COMMIT": Command.COMMIT,
    "ROLLBACK": Command.ROLLBACK,
    **dict.fromkeys(("SAVEPOINT", "RELEASE", "ROLLBACK_TO"), Command.OTHER),
}


class Statement(msgspec.Struct, frozen=True, eq=False):
    """`name` is the prepared statement, cursor or setting that `command` applies to, and is empty for all of them.

    For `SET_TASK` it is the value. `accesses` omits reads of the catalogue. `chains` is set by AND CHAIN, and
    `sets_access_mode` by anything that could make a transaction writable. See `QueryAnalyzer` for the other fields.
    """

    command: Command
    name: str = ""
    has_query: bool = False
    kinds: frozenset[str] = frozenset()
    accesses: tuple[Access, ...] = ()
    functions: frozenset[str] = frozenset()
    columns: frozenset[tuple[Table, str]] = frozenset()
    qualified_columns: frozenset[tuple[Table | None, str]] = frozenset()
    chains: bool = False
    sets_access_mode: bool = False


def parse_statements(sql: str) -> list[tuple[str, Statement]]:
    """Return the text and the analysis of each statement. Raise `ActionRefusedError` if any is not supported."""
    if len(sql) > _MAX_CACHED_LENGTH:
        return _split_and_analyze(sql)
    if PLAIN_SQL.fullmatch(sql):
        statements = _split_and_analyze_cached(_INTEGER.sub("1", sql))
        if not statements or statements[0][1].command is Command.QUERY:
            return [(sql, statement) for _, statement in statements]
    return _split_and_analyze_cached(sql)


def parse_statement(sql: str) -> Statement:
    """Like `parse_statements`, for text that may hold one statement at most."""
    statements = parse_statements(sql)
    if len(statements) > 1:
        raise ActionRefusedError(Reason.MALFORMED, f"Expected one SQL statement, and the text has {len(statements)}.")
    return statements[0][1] if statements else Statement(Command.OTHER)


def _split_and_analyze(sql: str) -> list[tuple[str, Statement]]:
    try:
        nodes = parse_sql(data := sql.encode())
        if len(nodes) > MAX_STATEMENTS:
            raise ActionRefusedError(Reason.TOO_LARGE, f"The message has over {MAX_STATEMENTS} statements.")
        # Each text extends from the previous semicolon to its own, and the last to the end, to include its comments.
        ends = [node.get("stmt_location", 0) + node["stmt_len"] + 1 for node in nodes[:-1]]
        texts = [data[start:end].decode() for start, end in zip([0, *ends], [*ends, len(data)], strict=True)]
        return [(text, _analyze_statement(node["stmt"])) for text, node in zip(texts, nodes, strict=False)]
    except RecursionError:
        raise ActionRefusedError(Reason.TOO_LARGE, "The statement is nested too deeply to be evaluated.") from None
    except UnicodeError, msgspec.DecodeError:
        raise ActionRefusedError(Reason.MALFORMED, "The SQL text is not valid UTF-8.") from None


_split_and_analyze_cached = lru_cache(maxsize=512)(_split_and_analyze)


def _analyze_statement(root: Node) -> Statement:
    [(node_type, node)] = root.items()
    match node_type:
        case "TransactionStmt":
            if (command := _TRANSACTION_COMMANDS.get(node["kind"].removeprefix("TRANS_STMT_"))) is None:
                raise create_unsupported_error("two-phase commit")
            return Statement(command, chains=node.get("chain", False), sets_access_mode="options" in node)
        case "VariableSetStmt":
            return _analyze_set(node)
        case "VariableShowStmt" | "UnlistenStmt" | "ConstraintsSetStmt":
            return Statement(Command.OTHER)
        case "DiscardStmt":
            return Statement(Command.DISCARD if node["target"] == "DISCARD_ALL" else Command.OTHER)
        case "DeallocateStmt":
            return Statement(Command.DEALLOCATE, node.get("name", ""))
        case "ClosePortalStmt":
            return Statement(Command.CLOSE, node.get("portalname", ""))
        case "FetchStmt":
            return Statement(Command.FETCH, node["portalname"])
        case "PrepareStmt":
            return _analyze_query(node["query"], Command.PREPARE, node["name"])
        case "ExecuteStmt":
            return _analyze_query({"params": node.get("params", [])}, Command.EXECUTE, node["name"])
        case "DeclareCursorStmt":
            return _analyze_query(node["query"], Command.DECLARE, node["portalname"])
    return _analyze_query(root, Command.COPY_IN if node.get("is_from") else Command.QUERY)


def _analyze_query(root: Node, command: Command, name: str = "") -> Statement:
    analyzer = QueryAnalyzer(root)
    for kind, table in analyzer.accesses:
        # An UPDATE of pg_settings is a SET.
        if kind != "select" and table.schema.startswith(("pg_", "information_schema")):
            raise create_unsupported_error(f"{kind} on {table}")
    accesses = tuple(access for access in dict.fromkeys(analyzer.accesses) if str(access.table) not in CATALOGUE_TABLES)
    return Statement(
        command,
        name,
        has_query=True,
        kinds=frozenset({access.kind for access in accesses} | (analyzer.kinds - {"select"})),
        accesses=accesses,
        functions=frozenset(analyzer.functions),
        columns=frozenset(analyzer.columns),
        qualified_columns=frozenset(analyzer.qualified_columns),
    )


def _analyze_set(node: Node) -> Statement:
    name, arguments = node.get("name", "").lower(), node.get("args", [])
    value = get_constant(arguments[0]) if len(arguments) == 1 else None
    statement = Statement(Command.OTHER if node.get("is_local") or name == "transaction" else Command.SET, name)
    if name == TASK_SETTING:
        if not node.get("is_local") or value is None:
            raise create_unsupported_error(f"this form of SET; write SET LOCAL {TASK_SETTING} = 'TOKEN'")
        return Statement(Command.SET_TASK, value)
    if name in _TRANSACTION_SETTINGS:
        return replace(statement, sets_access_mode=True)
    # RESET restores the value that the sidecar sent at login.
    resets = node["kind"] in ("VAR_RESET", "VAR_SET_DEFAULT") and (name in PINNED_SETTINGS or name in HARMLESS_SETTINGS)
    if resets or node["kind"] == "VAR_RESET_ALL" or is_setting_permitted(name, value):
        return statement
    raise create_unsupported_error(f'a change of the setting "{name[:100]}"')


def merge_source(statement: Statement, source: Statement) -> Statement:
    """Return an EXECUTE or a FETCH with the accesses of `source`, the statement that it runs."""
    if source.command not in (Command.QUERY, Command.PREPARE, Command.DECLARE) or not source.has_query:
        raise create_unsupported_error("EXECUTE or FETCH of a statement that is not a query")
    return replace(
        statement,
        has_query=True,
        kinds=statement.kinds | source.kinds,
        accesses=statement.accesses + source.accesses,
        functions=statement.functions | source.functions,
        columns=statement.columns | source.columns,
        qualified_columns=statement.qualified_columns | source.qualified_columns,
    )
