"""Handles the agent's messages after login.

An action is admitted at Bind, when its parameters are known, and ends when its portal completes. Before each admission
the pipeline is drained, so that a decision never depends on a message that the server may still reject. A simple query
is split into statements, which take the same path.
"""

import math
from functools import partial
from typing import Final

from outgate.model.base import Class
from outgate.protocols.postgres.action import SET_TASK_SQL
from outgate.protocols.postgres.statements import Command, Statement, parse_statement, parse_statements
from outgate.protocols.postgres.values import Value
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.postgres import messages
from outgate_sidecar.postgres.connection import GatedConnection, StatementError, get_rule
from outgate_sidecar.postgres.messages import MessageReader, encode_message
from outgate_sidecar.postgres.pipeline import HIDDEN_NAME, Portal
from outgate_sidecar.postgres.registry import PreparedStatement
from outgate_sidecar.postgres.transaction import Phase

_BIND_UNNAMED: Final = messages.encode_bind(b"")
_DESCRIBE_UNNAMED: Final = encode_message(b"D", b"P\0")
# The syntax error aborts the server's transaction, as any other SQL error would.
_FAILING_PARSE: Final = messages.encode_parse(HIDDEN_NAME, "refused by outgate")
_MAX_QUEUED_STEPS = 64


class QuerySession:
    def __init__(self, connection: GatedConnection) -> None:
        self._connection = connection
        self._agent, self._pipeline = connection.agent, connection.pipeline
        self._transaction, self._names = connection.transaction, connection.names
        # The portal whose hidden statements are the last that were queued, so that Execute need not repeat them.
        self._prepared_portal: Portal | None = None

    async def run(self) -> None:
        """Return when the agent disconnects. Raise `ActionRefusedError` if the connection cannot continue."""
        agent, pipeline = self._agent, self._pipeline
        while True:
            if not agent.messages or agent.is_congested or len(pipeline.steps) > _MAX_QUEUED_STEPS:
                if pipeline.steps:
                    await pipeline.drain()
                pipeline.flush_output()
                while not agent.messages or agent.is_congested:
                    agent.request_more()
                    if agent.is_closed:
                        return
                    await self._connection.wakeup.wait()
            message = agent.messages.popleft()
            type_byte = message[:1]
            if type_byte == b"X":
                return
            if pipeline.steps and type_byte in b"QPB":
                await pipeline.drain()
            if type_byte == b"S":
                await self._synchronize()
            elif not pipeline.has_failed:
                try:
                    await self._handle_message(type_byte, message)
                except StatementError as error:
                    await self._fail_statement(error)
                if type_byte in b"QF":
                    await self._synchronize()

    async def _handle_message(self, type_byte: bytes, message: bytes) -> None:
        match type_byte:
            case b"Q":
                await self._handle_query(MessageReader(message).read_sql())
            case b"P":
                await self._handle_parse(MessageReader(message))
            case b"B":
                await self._handle_bind(message)
            case b"D":
                self._handle_describe(message)
            case b"E":
                await self._handle_execute(MessageReader(message))
            case b"C":
                await self._handle_close(message)
            case b"H" | b"d" | b"c" | b"f":  # Responses are always flushed, and COPY data can follow a failed COPY.
                pass
            case _:
                detail = f"No rule can permit a message of type {type_byte!r}, such as a fast-path function call."
                raise self._connection.record_refusal(ActionRefusedError(Reason.UNINSPECTABLE, detail))

    async def _fail_statement(self, error: StatementError) -> None:
        pipeline = self._pipeline
        await pipeline.drain()
        if not pipeline.has_failed:
            if self._transaction.phase is not Phase.IDLE:
                pipeline.send(_FAILING_PARSE, dropped=b"E")
                await pipeline.drain()
            pipeline.has_failed = True
            pipeline.reply(error.response)

    async def _synchronize(self) -> None:
        pipeline, self._prepared_portal = self._pipeline, None
        if self._transaction.phase is not Phase.IDLE or not pipeline.server.is_closed:
            await self._transaction.synchronize()
        if pipeline.status == b"I":
            self._names.close_portals()
        pipeline.has_failed = False
        pipeline.reply(b"Z\0\0\0\5" + pipeline.status)

    async def _handle_query(self, sql: str) -> None:
        connection, pipeline = self._connection, self._pipeline
        try:
            statements = parse_statements(sql)
        except ActionRefusedError as refusal:
            raise connection.record_refusal(refusal, connection.create_action(sql, None)) from None
        if not statements:
            pipeline.reply(encode_message(b"I"))
        for text, statement in statements if len(statements) > 1 else ():
            connection.check_rules(connection.create_action(_replace_task_sql(text, statement), statement))
        for text, statement in statements:
            if pipeline.steps:
                await pipeline.drain()
                if pipeline.has_failed:
                    return
            text = _replace_task_sql(text, statement)
            portal = await self._open_portal(b"", text, statement, ())
            self._names.remove_statement(b"")
            pipeline.send(messages.encode_parse(b"", text), portal, b"1")
            pipeline.send(_BIND_UNNAMED, portal, b"2")
            pipeline.send(_DESCRIBE_UNNAMED, portal, b"n")
            await self._execute_portal(b"", portal, 0)

    async def _handle_parse(self, reader: MessageReader) -> None:
        connection, following = self._connection, self._agent.messages
        name, sql, type_oids = reader.read_name(), reader.read_sql(), reader.read_integers(4)
        try:
            self._names.check_new_name(name, sql)
            statement = parse_statement(sql)
        except ActionRefusedError as refusal:
            raise connection.record_refusal(refusal, connection.create_action(sql, None)) from None
        prepared = PreparedStatement(_replace_task_sql(sql, statement), statement, type_oids)
        if following and following[0][:1] == b"B" and following[0][5:].split(b"\0", 2)[1:2] == [name]:
            await self._handle_bind(following.popleft(), prepared)
            return
        # The text reaches the server before any Bind, so sending it is an action of its own.
        action = connection.create_action(prepared.sql, statement)
        action.phase = "prepare"
        portal = await connection.admit_statement(action, statement)
        self._transaction.mark_started()
        self._send_parse(name, prepared, portal)

    def _send_parse(self, name: bytes, prepared: PreparedStatement, portal: Portal) -> None:
        def add_statement(response: bytes) -> None:
            if response[:1] == b"1":
                self._names.add_statement(name, prepared)
                if portal.action.phase == "prepare":
                    portal.context.close()

        self._pipeline.send(messages.encode_parse(name, prepared.sql, prepared.type_oids), portal, b"", add_statement)

    async def _handle_bind(self, message: bytes, unsent: PreparedStatement | None = None) -> None:
        """`unsent` is the statement of the preceding Parse message, which is sent once the action is admitted."""
        reader = MessageReader(message)
        portal_name, statement_name = reader.read_name(), reader.read_name()
        try:
            prepared = unsent or self._names.get_statement(statement_name)
        except ActionRefusedError as refusal:
            raise self._connection.record_refusal(refusal) from None
        parameters = reader.read_parameters(prepared.type_oids)
        portal = await self._open_portal(portal_name, prepared.sql, prepared.statement, parameters)
        if unsent:
            self._send_parse(statement_name, unsent, portal)
        self._pipeline.send(message, portal)

    async def _open_portal(self, name: bytes, sql: str, statement: Statement, parameters: tuple[Value, ...]) -> Portal:
        connection, names = self._connection, self._names
        action = connection.create_action(sql, statement, parameters)
        try:
            if name:
                names.check_new_name(name)
            if statement.command is Command.PREPARE or statement.command is Command.DECLARE:
                names.check_new_name(statement.name.encode(), sql)
        except ActionRefusedError as refusal:
            raise connection.record_refusal(refusal, action) from None
        self._pipeline.flush_output()
        portal = await connection.admit_statement(action, statement)
        # If Bind fails, the old portal of this name is not executable either, because its action has ended.
        names.remove_portal(name)
        names.portals[name] = portal
        self._prepare_transaction(portal)
        return portal

    def _prepare_transaction(self, portal: Portal) -> None:
        context = portal.context
        decision, rule = context.decision, get_rule(context)
        needs_settings = rule.spec.settings and not decision.preliminary
        self._transaction.prepare_statement(
            portal.action.get_statement(),
            rule.resolve_settings(decision.token_state or context.state) if needs_settings else {},
            is_read=decision.class_ is Class.READ,
            is_writable=self._connection.server.is_writable,
        )
        self._prepared_portal = portal

    def _handle_describe(self, message: bytes) -> None:
        reader = MessageReader(message)
        is_statement, name = reader.read_bytes(1) == b"S", reader.read_name()

        def save_parameter_types(response: bytes) -> None:
            if response[:1] == b"t" and name in self._names.statements:
                self._names.statements[name].type_oids = MessageReader(response).read_integers(4)

        self._pipeline.send(message, on_response=save_parameter_types if is_statement else None)

    async def _handle_execute(self, reader: MessageReader) -> None:
        name, max_rows = reader.read_name(), reader.read_integer(4)
        portal = self._names.portals.get(name)
        if portal is None or portal is not self._prepared_portal:
            await self._pipeline.drain()
            if self._pipeline.has_failed:
                return
            portal = self._names.portals.get(name)
            # The server resolves the name in an EXECUTE or a FETCH only now.
            if portal is None or portal.action.source_sql != self._names.get_source_sql(portal.action.get_statement()):
                refusal = ActionRefusedError(Reason.UNINSPECTABLE, f"The portal {name!r} is not open, or has changed.")
                raise self._connection.record_refusal(refusal)
            self._prepare_transaction(portal)
        await self._execute_portal(name, portal, max_rows if max_rows < 2**31 else 0)

    async def _execute_portal(self, name: bytes, portal: Portal, max_rows: int) -> None:
        pipeline, quota, context = self._pipeline, portal.quota, portal.context
        statement = portal.action.get_statement()
        context.check_open()
        self._prepared_portal = None
        if is_limited := quota.remaining < math.inf:
            # One further row shows that the limit is exceeded.
            max_rows = min(max_rows or 2**31 - 1, max(int(quota.remaining), 0) + 1)
        if get_rule(context).vouching_columns and context.decision.class_ is Class.READ and portal.rows is None:
            portal.rows = []
            pipeline.send(encode_message(b"D", b"P%b\0" % name), portal, b"Tn", partial(setattr, portal, "description"))
        # A BEGIN inside the hidden block adopts it, and the server's warning about that is dropped.
        adopts_block = statement.command is Command.BEGIN and self._transaction.phase is Phase.HIDDEN_BLOCK
        on_response = partial(self._complete_portal, name, portal, statement)
        pipeline.send(messages.encode_execute(name, max_rows), portal, b"N" if adopts_block else b"", on_response)
        if is_limited or statement.command is not Command.QUERY:
            # Sync must wait: it would commit a write whose rows exceed the limit, and COPY would ignore it.
            await pipeline.drain()
        if quota.remaining < 0:
            context.close(Reason.TOO_LARGE)
            self._names.portals.pop(name, None)
            rule = get_rule(context)
            detail = f'Rule "{rule.name}" permits at most {rule.spec.max_rows} rows. Add a LIMIT or a condition.'
            raise StatementError(messages.encode_refusal(ActionRefusedError(Reason.TOO_LARGE, detail)))

    def _complete_portal(self, name: bytes, portal: Portal, statement: Statement, response: bytes) -> None:
        if response[:1] not in b"CIs" or portal.quota.remaining < 0:
            return
        if portal.rows:
            _vouch_for_portal(portal, portal.rows)
        if response[:1] == b"s":
            return
        portal.context.status = 0
        portal.context.close()
        if self._names.portals.get(name) is portal:
            del self._names.portals[name]
        if statement.command is Command.SET_TASK:
            self._transaction.task_reference = statement.name
        elif statement.command is not Command.QUERY:
            self._transaction.apply_statement(statement, portal.action.sql, response[5:])
            self._names.apply_statement(statement, portal)

    async def _handle_close(self, message: bytes) -> None:
        reader, pipeline = MessageReader(message), self._pipeline
        remove = self._names.remove_statement if reader.read_bytes(1) == b"S" else self._names.remove_portal
        name = reader.read_name()
        await pipeline.drain()
        if pipeline.has_failed:
            return
        remove(name)
        self._prepared_portal = None
        if pipeline.server.is_closed and self._transaction.phase is Phase.IDLE:
            pipeline.reply(encode_message(b"3"))
        else:
            pipeline.send(message)


def _replace_task_sql(sql: str, statement: Statement) -> str:
    return SET_TASK_SQL if statement.command is Command.SET_TASK else sql


def _vouch_for_portal(portal: Portal, rows: list[bytes]) -> None:
    from outgate.containment.column_values import vouch_for_rows

    context, fields = portal.context, messages.decode_row_description(portal.description)
    values = (
        [Value(data, field.is_binary, field.type_oid) for data, field in zip(reader.read_fields(), fields, strict=True)]
        for reader in map(MessageReader, rows)
    )
    state = context.decision.token_state or context.session.state
    source = context.apply_response_labels()
    vouch_for_rows(get_rule(context), portal.action, state, source, [field.name for field in fields], values)
    rows.clear()
