"""Admits one agent connection's actions, and keeps a logged-in server connection under them.

Reference: PostgreSQL / Connections to the server

The sidecar logs in with SCRAM, or with a plain password inside TLS if the server asks for one. When Vault replaces a
lease, the sidecar reconnects between transactions and restores settings and prepared statements. A `WITH HOLD` cursor
does not survive that, and a transaction that outlasts its lease fails. A lock closes every connection and cancels its
running statement.

Pipelines work, at one round trip to the server for each statement. If any rule of a database permits writes, each read
runs in a savepoint, which costs the server more time.
"""

import asyncio
import math
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import cast

from outgate.decide import decide
from outgate.headline import Evidence
from outgate.model.base import Class
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.postgres.rule import CompiledPostgresRule
from outgate.protocols.postgres.statements import Command, Statement
from outgate.protocols.postgres.values import Value
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.credentials.kinds.postgres import PostgresGrant
from outgate_sidecar.frontend import FrontendServices
from outgate_sidecar.gate.action_context import ActionContext, OutcomeFault
from outgate_sidecar.gate.client import ActionClient
from outgate_sidecar.postgres import messages
from outgate_sidecar.postgres.login import LOGIN_TIMEOUT_SECONDS, ServerConnection, log_in
from outgate_sidecar.postgres.pipeline import Pipeline, Portal, RowQuota
from outgate_sidecar.postgres.registry import NameRegistry
from outgate_sidecar.postgres.stream import MessageStream, Wakeup
from outgate_sidecar.postgres.transaction import Phase, Transaction


class StatementError(Exception):
    """One statement is not sent, and the connection stays open. `response` is the ErrorResponse for the agent."""

    def __init__(self, response: bytes) -> None:
        self.response = response


def get_rule(context: ActionContext) -> CompiledPostgresRule:
    return cast(CompiledPostgresRule, context.decision.rule)


class GatedConnection(ActionClient):
    """`action` is the connection's own. `parameters` are sent at login, and `task_reference` names a default task."""

    server: ServerConnection
    context: ActionContext

    def __init__(
        self,
        services: FrontendServices,
        agent: MessageStream,
        wakeup: Wakeup,
        action: PostgresAction,
        parameters: Mapping[str, str],
        task_reference: str,
    ) -> None:
        self.agent, self.wakeup = agent, wakeup
        self.pipeline = Pipeline(agent, MessageStream(wakeup), wakeup, services.masks)
        self.transaction = Transaction(self.pipeline)
        self.names = NameRegistry()
        self.is_admitting = False
        self._admitted_sql = ""
        self._services, self._gate = services, services.gate
        self._action, self._parameters, self._task_reference = action, parameters, task_reference
        self._task = cast(asyncio.Task[None], asyncio.current_task())
        self._is_cancel_requested = False
        self._evaluated_policy: Policy | None = None
        self._permits_writes = False
        agent.on_close = self._cancel_admission

    async def admit_connection(self) -> ActionContext:
        self._action.task_token = self._gate.session.task_handles.resolve_reference(self._task_reference)
        self.context = await self._admit(self._action, None)
        self.context.is_sending = False
        return self.context

    async def connect_server(self, context: ActionContext) -> None:
        """Log in with the grant of `context`, restore the session's state, and replace the current connection."""
        self._evaluate_policy(context.policy)
        grant, stream = cast(PostgresGrant, context.grant), MessageStream(self.wakeup)
        server = ServerConnection(stream, self._action.destination, get_rule(context), grant, self._permits_writes)
        await log_in(self._services.dialer, server, {**self._parameters, "database": self._action.database})
        settings = self.transaction.session_settings.values()
        requests = [messages.encode_message(b"Q", sql.encode() + b"\0") for sql in settings]
        try:
            async with asyncio.timeout(LOGIN_TIMEOUT_SECONDS):
                for request in (*requests, *self.names.encode_statements()):
                    stream.write(request)
                    while (await stream.receive_message())[:1] != b"Z":
                        pass
        except BaseException:
            server.close()
            raise
        if context is not self.context:
            self.server.close()
        self.server, self.pipeline.server = server, stream
        self.names.cursors.clear()

    def _evaluate_policy(self, policy: Policy) -> None:
        self._evaluated_policy = policy
        all_rules = cast(tuple[CompiledPostgresRule, ...], policy.get_table(self._action.destination).permitting_rules)
        rules = [rule for rule in all_rules if self._action.database in rule.spec.databases]
        self._permits_writes = any(rule.class_ is not Class.READ for rule in rules)
        self.pipeline.hides_error_details = any(rule.denied_columns for rule in rules)

    def create_action(
        self, sql: str, statement: Statement | None, parameters: tuple[Value, ...] = ()
    ) -> PostgresAction:
        action = self._action
        return PostgresAction(
            action.destination,
            action.database,
            sql,
            parameters=parameters,
            source_sql=self.names.get_source_sql(statement) if statement else "",
            credential=self.server.rule.spec.credential,
            row_functions=self.server.row_functions,
            statement=statement,
        )

    def _find_task_token(self, action: PostgresAction, statement: Statement) -> str:
        handles = self._gate.session.task_handles
        if statement.command is Command.SET_TASK:
            return handles.resolve_reference(statement.name)
        if statement.command is Command.ROLLBACK:  # It must succeed after the task has expired.
            return ""
        if statement.command is Command.FETCH and (cursor := self.names.cursors.get(statement.name.encode())):
            return cursor.task_token
        if reference := self.transaction.task_reference or self._task_reference:
            return handles.resolve_reference(reference)
        return handles.resolve_traceparent(traceparent) if (traceparent := action.find_traceparent()) else ""

    def record_refusal(self, refusal: ActionRefusedError, action: PostgresAction | None = None) -> StatementError:
        """Record a refusal that did not come from the gate, and return the error to raise."""
        self._gate.record_refusal("postgres", self._action.format_summary(), refusal, action)
        return StatementError(messages.encode_refusal(refusal))

    def check_rules(self, action: PostgresAction) -> None:
        """Raise `StatementError` if the rules deny `action`. This admits nothing."""
        session = self._gate.session
        decision = decide(session.policy, session.state, action, monotonic())
        if decision.reason in (Reason.NO_RULE, Reason.RULE_DENIES):
            raise self.record_refusal(decision.to_error(), action)

    async def admit_statement(self, action: PostgresAction, statement: Statement) -> Portal:
        """Pass `action` through the gate, or raise `StatementError`. No step may be pending.

        Between transactions, this also replaces a server connection that has closed, or whose lease was replaced.
        """
        try:
            action.task_token = self._find_task_token(action, statement)
        except ActionRefusedError as refusal:
            raise self.record_refusal(refusal, action) from None
        try:
            context = await self._admit(action, self.context)
        except ActionRefusedError as refusal:
            raise StatementError(messages.encode_refusal(refusal)) from None
        if context.policy is not self._evaluated_policy:
            self._evaluate_policy(context.policy)
        server = self.server
        if self.transaction.phase is Phase.IDLE and (
            context.grant is not server.grant or server.stream.is_closed or server.is_writable != self._permits_writes
        ):
            try:
                await self.connect_server(context)
            except ActionRefusedError as refusal:
                context.close(refusal.reason)
                raise StatementError(messages.encode_refusal(refusal)) from None
        context.send(b"".join([action.sql.encode(), *(value.data or b"" for value in action.parameters)]))
        context.is_sending = statement.command is Command.COPY_IN
        cursor = self.names.cursors.get(statement.name.encode()) if statement.command is Command.FETCH else None
        quota = cursor.quota if cursor else RowQuota(get_rule(context).spec.max_rows or math.inf)
        return Portal(action, context, quota, action.phase == "execute" and action.get_statement().has_query)

    async def _admit(self, action: PostgresAction, parent: ActionContext | None) -> ActionContext:
        self.is_admitting, self._admitted_sql = True, action.sql
        try:
            context = await self._gate.admit(action, self, parent)
        except asyncio.CancelledError:
            if self._is_cancel_requested and self._task.uncancel() == 0:
                raise StatementError(messages.encode_error("ERROR", "57014", "The statement was cancelled.")) from None
            raise
        finally:
            self.is_admitting = self._is_cancel_requested = False
            self._admitted_sql = ""
        if context.decision.rule is None:
            context.close(OutcomeFault.NOT_SENT)
            detail = "No rule permits this, and audit mode sends nothing with a credential."
            raise ActionRefusedError(Reason.NO_RULE, detail)
        return context

    async def collect_evidence(self, decision: Decision) -> Sequence[Evidence]:
        """A card's target is one line, so a statement of several is also given with its line breaks."""
        sql = self._admitted_sql.strip()
        return [Evidence("Statement", sql)] if "\n" in sql else []

    def cancel_held_statement(self) -> None:
        if not self._is_cancel_requested:
            self._is_cancel_requested = True
            self._task.cancel()

    def _cancel_admission(self) -> None:
        if self.is_admitting:
            self._task.cancel()

    def abort_action(self, refusal: ActionRefusedError) -> None:
        """A response cannot be interrupted without desynchronizing the client, so the connection ends."""
        self.context.stop(refusal)
        self.agent.write(self._services.masks.mask(messages.encode_refusal(refusal, "FATAL")))
        self.agent.close()
        self._task.cancel()

    def close_statements(self, fault: OutcomeFault | Reason | None) -> None:
        """Record the outcome of each statement that is still open."""
        for step in self.pipeline.steps:
            if step.portal:
                step.portal.context.close(fault or OutcomeFault.AGENT_GONE)
        self.names.close_portals()
