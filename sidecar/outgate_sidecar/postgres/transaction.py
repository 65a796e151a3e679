"""Tracks the server's transaction, and adds the hidden statements with which the server enforces a decision.

If no rule permits a write, the connection is read-only from its login and needs nothing more. Otherwise each read runs
in a read-only subtransaction. PostgreSQL cannot make a transaction writable again, but it does restore the mode when a
subtransaction ends. A savepoint needs a transaction block, so outside one the sidecar opens a hidden block and ends it
at Sync, where the server would have ended its implicit transaction.
"""

from collections.abc import Mapping
from enum import Enum, auto

from outgate.protocols.postgres.statements import Command, Statement
from outgate_sidecar.postgres import messages
from outgate_sidecar.postgres.pipeline import Pipeline


class Phase(Enum):
    IDLE = auto()
    IMPLICIT = auto()
    HIDDEN_BLOCK = auto()
    AGENT_BLOCK = auto()


class Transaction:
    """`task_reference` is the value of `SET LOCAL outgate.task`. `session_settings` has each committed SET."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.phase = Phase.IDLE
        self.task_reference = ""
        self.session_settings: dict[str, str] = {}
        self._pipeline = pipeline
        self._may_be_writable = False
        self._is_in_savepoint = False
        self._setting_names: set[str] = set()
        self._uncommitted_settings: dict[str, str] = {}

    def mark_started(self) -> None:
        if self.phase is Phase.IDLE:
            self.phase = Phase.IMPLICIT

    def prepare_statement(
        self, statement: Statement, settings: Mapping[str, str], *, is_read: bool, is_writable: bool
    ) -> None:
        """Queue what must precede `statement`. `is_writable` is the default mode of the server connection."""
        self.mark_started()
        send_hidden = self._pipeline.send_hidden
        self._may_be_writable |= statement.sets_access_mode
        needs_savepoint = statement.has_query and is_read and (is_writable or self._may_be_writable)
        if needs_savepoint and not self._is_in_savepoint:
            if self.phase is Phase.IMPLICIT:
                self.phase = Phase.HIDDEN_BLOCK
                send_hidden("BEGIN")
            send_hidden("SAVEPOINT outgate_read")
            send_hidden("SET LOCAL transaction_read_only = on")
        elif self._is_in_savepoint and not needs_savepoint:
            send_hidden("RELEASE outgate_read")
        self._is_in_savepoint = needs_savepoint
        if statement.has_query and (settings or self._setting_names):
            # An earlier statement of the transaction may have had another rule or another task.
            values = dict.fromkeys(self._setting_names, "") | dict(settings)
            self._setting_names.update(settings)
            calls = (f"pg_catalog.set_config(${2 * i + 1}, ${2 * i + 2}, true)" for i in range(len(values)))
            send_hidden(f"SELECT {', '.join(calls)}", [text.encode() for pair in values.items() for text in pair])

    def apply_statement(self, statement: Statement, sql: str, tag: bytes) -> None:
        """Update the state after the server has completed `statement` with the command tag `tag`."""
        match statement.command:
            case Command.BEGIN:
                self.phase = Phase.AGENT_BLOCK
            case Command.COMMIT | Command.ROLLBACK:
                self._end_transaction(is_committed=tag.startswith(b"COMMIT"))
                self.phase = Phase.AGENT_BLOCK if statement.chains else Phase.IMPLICIT
            case Command.SET:
                self._uncommitted_settings.pop(statement.name, None)
                self._uncommitted_settings[statement.name] = sql
            case Command.DISCARD:
                self.session_settings.clear()

    def _end_transaction(self, *, is_committed: bool) -> None:
        for name, sql in self._uncommitted_settings.items() if is_committed else ():
            self.session_settings.pop(name, None)
            self.session_settings[name] = sql
        self._uncommitted_settings.clear()
        self._setting_names.clear()
        self.task_reference = ""

    async def synchronize(self) -> None:
        """Send Sync, end a hidden block, and wait for ReadyForQuery, which the caller relays."""
        pipeline, is_hidden = self._pipeline, self.phase is Phase.HIDDEN_BLOCK
        if is_hidden and not pipeline.has_failed:
            pipeline.send_hidden("COMMIT")
        pipeline.send(messages.SYNC, None, b"Z", self._save_status)
        await pipeline.drain()
        has_failed = pipeline.has_failed
        if is_hidden and pipeline.status != b"I":
            pipeline.send_hidden("ROLLBACK")
            pipeline.send(messages.SYNC, None, b"Z", self._save_status)
            await pipeline.drain()
        self._is_in_savepoint &= pipeline.status == b"T"
        self.phase = Phase.IDLE if pipeline.status == b"I" else Phase.AGENT_BLOCK
        if self.phase is Phase.IDLE:
            self._end_transaction(is_committed=not has_failed)

    def _save_status(self, message: bytes) -> None:
        if message[:1] == b"Z":
            self._pipeline.status = message[5:]
