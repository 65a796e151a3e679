"""A PostgreSQL connection or statement, as an action."""

import re
from collections.abc import Iterator
from typing import ClassVar, Literal
from urllib.parse import quote

from outgate.action import Action
from outgate.headline import Headline
from outgate.protocols.postgres.allowlists import ROW_FUNCTIONS
from outgate.protocols.postgres.statements import Command, Statement, merge_source, parse_statement
from outgate.protocols.postgres.values import Value
from outgate.reasons import ActionRefusedError, Reason

# Replaces the agent's statement, so that its token reaches neither a record nor the server's log.
SET_TASK_SQL = "SET LOCAL outgate.task = ''"
# As a SQL commenter writes it.
TRACEPARENT = re.compile(r"traceparent='(00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2})'(?=,\w+='|\*/)")


class PostgresAction(Action):
    """In the phase `prepare`, the server parses `sql` and does not run it. In `connect` there is no `sql`.

    `source_sql` is the prepared statement or cursor that an EXECUTE or a FETCH refers to. `credential` and
    `row_functions` describe the open connection: its login, and the server's functions that accept an entire row.
    `statement` caches the analysis.
    """

    protocol: ClassVar[str] = "postgres"

    database: str
    sql: str = ""
    phase: Literal["connect", "prepare", "execute"] = "execute"
    parameters: tuple[Value, ...] = ()
    source_sql: str = ""
    task_token: str = ""
    credential: str | None = None
    row_functions: frozenset[str] = ROW_FUNCTIONS
    statement: Statement | None = None

    def get_statement(self) -> Statement:
        """Raise `ActionRefusedError` if the SQL cannot be parsed or resolved."""
        statement = self.statement = self.statement or parse_statement(self.sql)
        if statement.command not in (Command.EXECUTE, Command.FETCH) or self.phase != "execute":
            return statement
        if not self.source_sql:
            detail = f'This connection has no prepared statement or cursor "{statement.name}".'
            raise ActionRefusedError(Reason.UNINSPECTABLE, detail)
        return merge_source(statement, parse_statement(self.source_sql))

    def format_url(self) -> str:
        return f"{self.destination}/{self.database if self.database.isalnum() else quote(self.database, safe='')}"

    def format_summary(self) -> str:
        return f"{self.format_url()} {self.sql.strip()}".rstrip()

    def get_headline(self) -> Headline:
        arguments = {
            f"${number}": value.format_text() if value.data and value.decode_text() is None else value.decode_text()
            for number, value in enumerate(self.parameters[:16], 1)
        }
        return Headline(self.sql.strip() or f"connect to {self.format_url()}", arguments)

    def get_details(self) -> list[tuple[str, str]]:
        parameters = ", ".join(f"${number} = {value.format_text()}" for number, value in enumerate(self.parameters, 1))
        details = [("parameters", parameters)] if parameters else []
        if self.source_sql:
            details.append(("runs", self.source_sql))
        if self.phase == "prepare":
            details.append(("phase", "the statement is only prepared, and each execution is evaluated separately"))
        elif self.get_statement().command is Command.COPY_IN:
            details.append(("data", "the agent may send any rows, which are not shown here"))
        return details

    def get_identity_fields(self) -> Iterator[bytes]:
        for text in (self.format_url(), self.phase, self._remove_traceparent(), self.source_sql, self.task_token):
            yield text.encode(errors="backslashreplace")
        for value in self.parameters:
            yield repr((value.data is None, value.is_binary, value.type_oid)).encode()
            yield value.data or b""

    def _split_final_comment(self) -> tuple[str, str]:
        """Return the SQL before a final comment, and that comment or an empty string. It cannot be part of a value."""
        head, separator, comment = self.sql.rpartition("/*")
        is_final_comment = comment.rstrip("; \n").endswith("*/") and '"' not in comment and "$" not in comment
        return (head, separator + comment) if is_final_comment else (self.sql, "")

    def find_traceparent(self) -> str:
        """Return the `traceparent` that a SQL commenter has appended, or an empty string."""
        match = TRACEPARENT.search(self._split_final_comment()[1]) if "traceparent" in self.sql else None
        return match[1] if match else ""

    def _remove_traceparent(self) -> str:
        """A retry has another trace id."""
        head, comment = self._split_final_comment()
        return head + TRACEPARENT.sub("", comment, count=1)

    @property
    def token(self) -> str:
        return self.task_token

    @property
    def duplex(self) -> bool:
        return False

    def get_outbound_text(self) -> bytes:
        texts = (
            value.data or b"" if (text := value.decode_text()) is None else text.encode() for value in self.parameters
        )
        return b"\n".join([self.sql.encode(errors="backslashreplace"), self.source_sql.encode(), *texts])

    def get_declared_bytes(self) -> int:
        return len(self.sql.encode(errors="replace")) + sum(len(value.data or b"") for value in self.parameters)

    def get_size_bytes(self) -> int:
        return self.get_declared_bytes()
