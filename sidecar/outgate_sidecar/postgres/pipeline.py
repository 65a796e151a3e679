"""Sends messages to the server, and matches each response to the message that caused it.

Everything is sent in the extended protocol, in which the server rejects text that holds two statements. Each message
is a `Step`. After an error the server skips all messages until Sync, and so does the queue of steps.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.postgres.allowlists import PINNED_SETTINGS
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.postgres import messages
from outgate_sidecar.postgres.messages import encode_message
from outgate_sidecar.postgres.stream import MessageStream, Wakeup

MAX_VOUCHING_BYTES = 2**20
"""Limit: Part of a PostgreSQL result that vouches. Beyond it, the remaining rows vouch for nothing."""

HIDDEN_NAME = b"outgate.hidden"
# The types of the responses that complete each type of message.
_FINAL_RESPONSES = dict(zip(b"PBCDES", (b"1", b"2", b"3", b"Tn", b"CIs", b"Z"), strict=True))
_ALL_RESPONSES = b"123tTnDCIsZ"
_DATA_ROW, _COPY_DATA, _ERROR, _NOTICE, _PARAMETER_STATUS, _COPY_IN, _SYNC = b"DdENSGS"
_CLOSE_HIDDEN = [encode_message(b"C", kind + HIDDEN_NAME + b"\0") for kind in (b"S", b"P")]


@dataclass(slots=True)
class RowQuota:
    """The rows that a statement, or all fetches from one cursor, may still return. It is negative once exceeded."""

    remaining: float


@dataclass(slots=True, eq=False)
class Portal:
    """An admitted statement. `rows` collects its DataRow messages if the rule vouches for some of their fields."""

    action: PostgresAction
    context: ActionContext
    quota: RowQuota
    has_data: bool
    rows: list[bytes] | None = None
    description: bytes = b""


class Step(msgspec.Struct, frozen=True):
    """`dropped` has the response types that the agent does not receive. `on_response` receives all but rows."""

    type_byte: int
    dropped: bytes
    portal: Portal | None
    on_response: Callable[[bytes], None] | None


class Pipeline:
    """`has_failed` is set from an error until the next Sync. `status` is that of the last ReadyForQuery."""

    def __init__(self, agent: MessageStream, server: MessageStream, wakeup: Wakeup, masks: SecretRegistry) -> None:
        self.server = server
        self.has_failed = False
        self.status = b"I"
        self.steps: deque[Step] = deque()
        self.hides_error_details = False
        self._agent = agent
        self._wakeup = wakeup
        self._masks = masks
        self._requests: list[bytes] = []
        self._output: list[bytes] = []
        # The actions with data in `_output` whose labels other pods may still lack.
        self._unshared_contexts: list[ActionContext] = []
        self._batch: list[bytes] = []
        self._batch_portal: Portal | None = None
        self._copying_portal: Portal | None = None

    def send(
        self,
        message: bytes,
        portal: Portal | None = None,
        dropped: bytes = b"",
        on_response: Callable[[bytes], None] | None = None,
    ) -> None:
        """Queue `message`. `drain` transmits it."""
        self._requests.append(message)
        self.steps.append(Step(message[0], dropped, portal, on_response))

    def send_hidden(self, sql: str, values: Sequence[bytes] = ()) -> None:
        """Queue a statement under a name of its own, so that the agent's unnamed statement and portal survive."""
        parse, bind = messages.encode_parse(HIDDEN_NAME, sql), messages.encode_bind(HIDDEN_NAME, values)
        for message in (*_CLOSE_HIDDEN, parse, bind, messages.encode_execute(HIDDEN_NAME)):
            self.send(message, dropped=_ALL_RESPONSES)

    def reply(self, message: bytes) -> None:
        """Queue the sidecar's own response to the agent. No step may be pending."""
        self._output.append(self._masks.mask(message) if message[0] == _ERROR else message)

    def flush_output(self) -> None:
        if self._batch:
            self._deliver_batch()
        if self._output and not self._unshared_contexts:
            self._agent.write_in_batch(b"".join(self._output))
            self._output.clear()

    async def drain(self) -> None:
        """Transmit the queued messages, and relay responses until every step has completed or been skipped."""
        agent, server = self._agent, self.server
        if self._requests:
            if self.steps[-1].type_byte != _SYNC:
                self._requests.append(messages.FLUSH)
            server.write_in_batch(b"".join(self._requests))
            self._requests.clear()
        while self.steps:
            if server.messages and not agent.is_congested:
                self._relay_responses()
                while self._unshared_contexts:
                    if step := self._unshared_contexts[-1].find_state_sharing():
                        await step
                    self._unshared_contexts.pop()
                if not self.steps:
                    return
                if server.messages and not agent.is_congested:  # They arrived during the wait.
                    self.flush_output()
                    continue
            if (portal := self._copying_portal) and (byte_count := self._relay_copy_data(portal)):
                await portal.context.reserve_bytes(byte_count)
                continue
            self.flush_output()
            if agent.is_closed:
                raise ConnectionResetError("the agent closed the connection")
            server.request_more()
            if server.is_closed and not server.messages:
                raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The server closed the connection.")
            await self._wakeup.wait()

    def _relay_responses(self) -> None:
        responses, steps, batch = self.server.messages, self.steps, self._batch
        while responses and steps:
            step = steps[0]
            portal, final_types = step.portal, _FINAL_RESPONSES[step.type_byte]
            if portal is not self._batch_portal:
                self._deliver_batch()
                self._batch_portal = portal
            while responses:
                message = responses.popleft()
                type_byte = message[0]
                if portal and type_byte in b"Dd":
                    portal.quota.remaining -= 1
                    if portal.quota.remaining >= 0:
                        batch.append(message)
                elif type_byte == _ERROR:
                    self._handle_error(step, message)
                    break
                else:
                    if type_byte not in final_types:
                        message = self._inspect_response(message, portal)
                    if type_byte not in step.dropped and not (portal and portal.quota.remaining < 0):
                        batch.append(message)
                    if step.on_response:
                        if type_byte in b"CIs":  # The callback may close the context.
                            self._deliver_batch()
                        step.on_response(message)
                    if type_byte in final_types:
                        steps.popleft()
                        break
        self._deliver_batch()

    def _inspect_response(self, message: bytes, portal: Portal | None) -> bytes:
        if message[0] == _COPY_IN:
            self._copying_portal = portal
        elif message[0] == _PARAMETER_STATUS:
            name, value = message[5:].decode(errors="replace").split("\0")[:2]
            if PINNED_SETTINGS.get(name, value) != value:
                raise ActionRefusedError(Reason.AMBIGUOUS, f"A function on the server changed the setting {name}.")
        elif message[0] == _NOTICE and self.hides_error_details:
            return messages.remove_error_details(message)
        return message

    def _handle_error(self, step: Step, message: bytes) -> None:
        if b"E" not in step.dropped:
            self._batch.append(messages.remove_error_details(message) if self.hides_error_details else message)
        self._deliver_batch()
        self.has_failed, self._copying_portal = True, None
        while self.steps and self.steps[0].type_byte != _SYNC:
            if portal := self.steps.popleft().portal:
                portal.context.status = 1
                portal.context.close()

    def _deliver_batch(self) -> None:
        """Only a query's responses hold data. The others are masked and add no label, so BEGIN taints no task."""
        batch, portal = self._batch, self._batch_portal
        if not batch:
            return
        data = b"".join(batch)
        masked: bytes
        if portal and portal.has_data:
            masked = portal.context.deliver(data)
            self._unshared_contexts.append(portal.context)
        else:
            masked = self._masks.mask(data)
        if masked != data:
            masked = messages.restore_framing(batch, masked)
        elif portal and portal.rows is not None and portal.context.received_bytes <= MAX_VOUCHING_BYTES:
            portal.rows += (message for message in batch if message[0] == _DATA_ROW)
        self._output.append(masked)
        batch.clear()

    def _relay_copy_data(self, portal: Portal) -> int:
        """Return the size of the next message if that needs a reservation of a shared budget, and otherwise 0."""
        agent, server = self._agent, self.server
        while agent.messages and not server.is_congested:
            if agent.messages[0][0] == _COPY_DATA and portal.context.needs_reservation(len(agent.messages[0]) - 5):
                return len(agent.messages[0]) - 5
            message = agent.messages.popleft()
            if message[0] == _COPY_DATA:
                portal.context.send(message[5:])
                server.write(message)
            elif message[:1] not in b"HS":  # The protocol ignores Flush and Sync during COPY.
                end = encode_message(b"c") if message[:1] == b"c" else encode_message(b"f", b"aborted by the client\0")
                server.write(end + messages.FLUSH)
                self._copying_portal, portal.context.is_sending = None, False
                return 0
        agent.request_more()
        return 0
