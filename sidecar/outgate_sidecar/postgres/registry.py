"""The prepared statements, portals and cursors of one connection.

The sidecar evaluates the SQL that it has stored under a name, and the server runs its own. The two stay equal because
an entry is added only when the server confirms it. An entry that the server has dropped is harmless: its use fails.
"""

from dataclasses import dataclass

from outgate.protocols.postgres.statements import Command, Statement
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.postgres import messages
from outgate_sidecar.postgres.pipeline import HIDDEN_NAME, Portal, RowQuota

MAX_PREPARED_BYTES = 8 * 2**20
"""Limit: SQL text of one connection's prepared statements, each counted as 1 KiB at least. Beyond it, a further one is
refused with `too-many`.
"""
MAX_CURSOR_BYTES = 2**20
"""Limit: The same for its cursors. Beyond it, the oldest can no longer be fetched from."""
_MIN_ENTRY_BYTES = 1024


@dataclass(slots=True)
class PreparedStatement:
    """`is_from_sql` is set if `sql` is a PREPARE statement, rather than the text of a Parse message."""

    sql: str
    statement: Statement
    type_oids: list[int]
    is_from_sql: bool = False


@dataclass(slots=True)
class Cursor:
    sql: str
    task_token: str
    quota: RowQuota


class NameRegistry:
    """Portals and cursors share one namespace on the server, so adding either removes the other."""

    def __init__(self) -> None:
        self.statements: dict[bytes, PreparedStatement] = {}
        self.portals: dict[bytes, Portal] = {}
        self.cursors: dict[bytes, Cursor] = {}
        self._prepared_bytes = 0

    def check_new_name(self, name: bytes, sql: str = "") -> None:
        if name == HIDDEN_NAME or not name.isascii():
            raise ActionRefusedError(Reason.MALFORMED, f"The name {name!r} is reserved or is not ASCII.")
        if name and sql and self._prepared_bytes + len(sql) > MAX_PREPARED_BYTES:
            raise ActionRefusedError(Reason.TOO_MANY, "The connection has too many prepared statements. Close some.")

    def get_statement(self, name: bytes) -> PreparedStatement:
        if (prepared := self.statements.get(name)) is None or prepared.is_from_sql:
            raise ActionRefusedError(Reason.UNINSPECTABLE, f"No Parse message has prepared the statement {name!r}.")
        return prepared

    def get_source_sql(self, statement: Statement) -> str:
        """Return the SQL that an EXECUTE or a FETCH runs. It is empty for any other statement, or an unknown name."""
        if statement.command is not Command.EXECUTE and statement.command is not Command.FETCH:
            return ""
        source = (self.cursors if statement.command is Command.FETCH else self.statements).get(statement.name.encode())
        return source.sql if source else ""

    def add_statement(self, name: bytes, prepared: PreparedStatement) -> None:
        self.remove_statement(name)
        self.statements[name] = prepared
        self._prepared_bytes += max(len(prepared.sql), _MIN_ENTRY_BYTES)

    def remove_statement(self, name: bytes) -> None:
        if prepared := self.statements.pop(name, None):
            self._prepared_bytes -= max(len(prepared.sql), _MIN_ENTRY_BYTES)

    def remove_portal(self, name: bytes) -> None:
        self.cursors.pop(name, None)
        if portal := self.portals.pop(name, None):
            portal.context.close()

    def close_portals(self) -> None:
        while self.portals:
            self.portals.popitem()[1].context.close()

    def apply_statement(self, statement: Statement, portal: Portal) -> None:
        """Update the entries after the server has completed `statement`."""
        command, name, action = statement.command, statement.name.encode(), portal.action
        if command is Command.PREPARE:
            self.add_statement(name, PreparedStatement(action.sql, statement, [], is_from_sql=True))
        elif command is Command.DECLARE:
            self.remove_portal(name)
            self.cursors[name] = Cursor(action.sql, action.task_token, portal.quota)
            while sum(max(len(cursor.sql), _MIN_ENTRY_BYTES) for cursor in self.cursors.values()) > MAX_CURSOR_BYTES:
                del self.cursors[next(iter(self.cursors))]
        if command in (Command.DEALLOCATE, Command.DISCARD):
            for removed_name in [name] if name else [key for key in self.statements if key]:
                self.remove_statement(removed_name)
        if command in (Command.CLOSE, Command.DISCARD):
            for removed_name in [name] if name else list(self.cursors):
                self.remove_portal(removed_name)

    def encode_statements(self) -> list[bytes]:
        """Return the messages that prepare the same statements on another connection, the unnamed one last."""
        return [
            messages.encode_message(b"Q", prepared.sql.encode() + b"\0")
            if prepared.is_from_sql
            else messages.encode_parse(name, prepared.sql, prepared.type_oids) + messages.SYNC
            for name, prepared in sorted(self.statements.items(), key=lambda item: not item[0])
        ]
