"""The second half of the gate: one action from its intent record to its outcome record.

A front end only transfers bytes. It passes each outgoing chunk through `send` and each incoming chunk through `deliver`
or a `ResponseStream`, and writes what they return. Incoming data always takes three steps, in this order:

1. Label. The session's new labels are on disk first, so that a crash cannot clear them once the agent has the data.
2. Mask. Secrets are replaced.
3. Add to the response history. Only masked data is stored, because cards and records quote the history.

Each of these methods raises `ActionRefusedError` once the action has ended, so a front end has no flag to check. Only
this module creates a `Deliverable`, and a front end's write method accepts nothing else.
"""

import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NewType, Self

from outgate import events
from outgate.action import Action
from outgate.containment.evaluation import check_counters
from outgate.containment.labelling import create_source, get_label_origins
from outgate.containment.response_history import ResponseSource
from outgate.policy.decision import BudgetCounter, Decision
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.trace import LabelSource
from outgate.upload_monitor import UploadMonitor, create_upload_monitor
from outgate_sidecar.credentials.grant import Grant
from outgate_sidecar.credentials.issued_tokens import IssuedTokenStore
from outgate_sidecar.event_loop import log_error
from outgate_sidecar.gate.byte_allowance import ByteAllowance
from outgate_sidecar.gate.client import ActionClient
from outgate_sidecar.gate.model_budgets import ModelReservation
from outgate_sidecar.gate.model_meter import ModelMeters
from outgate_sidecar.links.shared_budgets import SharedBudgetClient
from outgate_sidecar.links.shared_state import SharedStateClient
from outgate_sidecar.masking.registry import SecretRegistry, StreamMasker
from outgate_sidecar.session.session import Session
from outgate_sidecar.telemetry.metrics import Metrics

Deliverable = NewType("Deliverable", bytes)
"""Upstream data that has been labelled, masked and added to the response history."""


class OutcomeFault(StrEnum):
    """Why an action ended early, where no `Reason` applies. The values are stored in records and never change."""

    AGENT_GONE = "agent-gone"
    CONNECTION_LOST = "connection-lost"
    NOT_CLOSED = "not-closed"
    NOT_SENT = "not-sent"
    SIGNAL = "signal"


@dataclass(frozen=True)
class ContextServices:
    """Components shared by a session's actions. `open_actions` contains those with an intent and no outcome."""

    session: Session
    shared_state: SharedStateClient
    shared_budgets: SharedBudgetClient
    masks: SecretRegistry
    metrics: Metrics
    model_meters: ModelMeters
    open_actions: set[ActionContext] = field(default_factory=set)
    issued_tokens: IssuedTokenStore = field(default_factory=IssuedTokenStore)


def convert_to_refusal(error: Exception) -> ActionRefusedError:
    """Return a refusal unchanged. Log any other exception as a bug, omitting its message, which may quote a secret."""
    if isinstance(error, ActionRefusedError):
        return error
    log_error("an action failed", error)
    return ActionRefusedError(Reason.INTERNAL, "The sidecar could not handle this action. Its log has the cause.")


class ActionContext:
    """A committed action. Use it in a `with` block, or call `close`; either records the one outcome.

    `policy` and `state` are those of the commit, and `seq` is the intent's record number. The front end sets `status`,
    and clears `is_sending` once the agent can send no more. `parent` is the open action that this one runs inside.
    """

    def __init__(
        self,
        services: ContextServices,
        client: ActionClient,
        action: Action,
        decision: Decision,
        *,
        intent: events.Intent,
        seq: int,
        grant: Grant | None,
        parent: ActionContext | None,
        shared_byte_counters: Sequence[BudgetCounter] = (),
        find_barrier: Callable[[ActionContext], Awaitable[object] | None] | None = None,
        model_reservation: ModelReservation | None = None,
    ) -> None:
        self.session = session = services.session
        # The response to a credentialed request may contain a newly issued token.
        self.masks = services.masks.create_view(
            (session.policy, action.destination.host),
            token_formats=grant is not None,
            principal=(decision.token_state or session.state).task.principal,
        )
        self.policy, self.state = session.policy, session.state
        self.action, self.decision = action, decision
        self.containment = session.policy.containment.by_rule[decision.rule]
        self.seq, self.grant = seq, grant
        self.meter = services.model_meters.create_meter(decision, model_reservation) if decision.model_call else None
        # Set if the agent has gone, and the response is read only for its usage.
        self.is_abandoned = False
        self._allowance: ByteAllowance | None = None
        if shared_byte_counters:
            self._allowance = ByteAllowance(services.shared_budgets, shared_byte_counters, action.get_declared_bytes())
        self._find_barrier = find_barrier
        self.approved = intent.approval is not None
        self.is_sending = True
        self.status: int | None = None
        self.sent_bytes = self.received_bytes = 0
        self._services, self._client, self._parent = services, client, parent
        self._target = intent.target
        self._children: list[ActionContext] = []
        self._source: ResponseSource | None = None
        self._digest: hashlib._Hash | None = None
        self._charged_bytes: int | None = None
        self._may_stream = isinstance(action, HttpAction) and not action.complete
        self._upload_monitor: UploadMonitor | None = None
        self._commit_time = time.monotonic()
        self._closed = False
        self._stop_refusal: ActionRefusedError | None = None
        services.open_actions.add(self)
        if parent is not None:
            parent._children.append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """Record the outcome. An exception is re-raised as a refusal, and cancellation is recorded as `agent-gone`."""
        if isinstance(error, Exception):
            refusal = convert_to_refusal(error)
            self.close(refusal.reason)
            raise refusal from None
        self.close(None if error is None else OutcomeFault.AGENT_GONE)

    @property
    def issued_tokens(self) -> IssuedTokenStore:
        return self._services.issued_tokens

    def get_response_labels(self) -> dict[str, LabelSource]:
        """Return the labels that the response has added so far."""
        return get_label_origins(self._source, self.session.id) if self._source else {}

    def set_grant(self, grant: Grant) -> None:
        """Use an issued token in place of the rule's credential. Call before anything is sent."""
        self.grant, self.masks.token_formats = grant, True

    def check_open(self) -> None:
        """Raise `ActionRefusedError` if the action has ended."""
        if self._closed:
            raise self._stop_refusal or ActionRefusedError(Reason.UPSTREAM_FAILED, "The action has already ended.")

    # From the agent to the upstream.

    @property
    def has_byte_budget(self) -> bool:
        return self._allowance is not None or any(counter.counts_bytes for counter in self.decision.counters)

    def needs_reservation(self, byte_count: int) -> bool:
        return self._allowance is not None and self.sent_bytes + byte_count > self._allowance.reserved_bytes

    async def reserve_bytes(self, byte_count: int) -> None:
        """Wait until the shared budgets cover `byte_count` more bytes. If they cannot, the action is stopped."""
        if self._allowance and self.needs_reservation(byte_count):
            await self._stop_on_refusal(self._allowance.reserve_bytes(self.sent_bytes + byte_count))
            self.check_open()

    async def _stop_on_refusal(self, step: Awaitable[object]) -> None:
        try:
            await step
        except ActionRefusedError as refusal:
            self.stop(refusal)
            raise
        if self._stop_refusal:
            raise self._stop_refusal

    def send(self, data: bytes) -> bytes:
        """Count `data` and charge it to the budgets, then return it to be written upstream.

        Call `reserve_bytes` first, unless the action has declared these bytes.
        """
        self.check_open()
        if self._may_stream:
            self._check_upload(data)
        if self.decision.counters or self._allowance:
            self._charge_bytes(self.sent_bytes + len(data))
        self.sent_bytes += len(data)
        self._digest = self._digest or hashlib.sha256()
        self._digest.update(data)
        return data

    def reset_sent_count(self) -> None:
        """Call before the body is sent again, to an upstream that processed none of it."""
        self.sent_bytes, self._digest, self._upload_monitor = 0, None, None

    def _check_upload(self, chunk: bytes) -> None:
        try:
            self._upload_monitor = self._upload_monitor or create_upload_monitor(self.policy, self.state, self.action)
            self._may_stream = self._upload_monitor is not None
            if self._upload_monitor:
                self._upload_monitor.check_chunk(chunk, self._commit_time)
        except ActionRefusedError as refusal:
            self.stop(refusal)
            raise

    def _charge_bytes(self, total_bytes: int) -> None:
        amount = total_bytes - (
            self.action.get_declared_bytes() if self._charged_bytes is None else self._charged_bytes
        )
        counters = [counter for counter in self.decision.counters if counter.counts_bytes]
        if (counters or self._allowance) and amount > 0:
            try:
                if self._allowance:
                    self._allowance.check_reserved(total_bytes)
                check_counters(counters, self.session.state, amount, self.session.get_time())
                self.session.apply_unrecorded(
                    events.Charged(tuple((counter.name, counter.expires_at, amount) for counter in counters))
                )
            except ActionRefusedError as refusal:
                self.stop(refusal)
                raise
            self._charged_bytes = total_bytes

    # From the upstream to the agent.

    def apply_response_labels(self) -> ResponseSource:
        """Label the session durably. Call it directly only for a response without data, such as an exit status.

        The new labels can stop this action, and so does a failure to save them.
        """
        if self._source is not None and not (self._closed or self.session.has_unsaved_state):
            return self._source
        self.check_open()
        source = self._source or self._label_session()
        if self.session.has_unsaved_state:
            try:
                self.session.save_state()
            except ActionRefusedError as refusal:
                self.stop(refusal)
        self.check_open()
        return source

    def add_labels(self, labels: frozenset[str]) -> None:
        """Label the session durably when the response contains data that another rule covers."""
        source = self.apply_response_labels()
        source.labels |= labels
        if not labels <= self.session.state.labels:
            self.session.add_labels(get_label_origins(source, self.session.id), self.decision.token_state)
        self.apply_response_labels()

    def get_late_labels(self) -> frozenset[str]:
        """Return the response's labels that its rule does not have: those of a store, or of another rule's data."""
        labels = self._source.labels - self.decision.labels if self._source else frozenset()
        if self.containment.store and not self.decision.preliminary:
            return labels.union(self._services.shared_state.get_store_labels(self.containment.store))
        return labels

    def find_state_sharing(self) -> Awaitable[object] | None:
        """Return a wait until other pods have what this action has added to its task or Job, unless they have it."""
        step = self._find_barrier and self._find_barrier(self)
        return self._finish_sharing(step) if step else None

    async def _finish_sharing(self, step: Awaitable[object]) -> None:
        await self._stop_on_refusal(step)
        await self.share_state()

    async def share_state(self) -> None:
        """Call between `deliver` and the write to the agent. The action may have completed in between."""
        if step := self.find_state_sharing():
            await step

    def deliver(self, message: bytes) -> Deliverable:
        """Label, mask and add to the response history one complete message."""
        source = self.apply_response_labels()
        return self._add_to_history(source, self.masks.mask(message))

    def deliver_metadata(self, metadata: bytes) -> Deliverable:
        """Label and mask data that is not part of the response's body, such as headers."""
        self.apply_response_labels()
        return Deliverable(self.masks.mask(metadata))

    def deliver_opaque(self, chunk: bytes) -> Deliverable:
        """Label the session for compressed data that is not decoded. It has no text to mask or to remember."""
        self.apply_response_labels()
        self.received_bytes += len(chunk)
        return Deliverable(chunk)

    def deliver_scrubbed(self, chunks: Iterator[bytes], *, is_encoded: bool) -> Iterator[Deliverable]:
        """Like `deliver`, for the lazy output of a scrubber, which masks. With `is_encoded`, see `add_decoded_text`."""
        source = self.apply_response_labels()
        for chunk in chunks:
            self.received_bytes += len(chunk) * is_encoded
            yield Deliverable(chunk) if is_encoded else self._add_to_history(source, chunk)
            self.apply_response_labels()

    def add_decoded_text(self, masked: bytes) -> None:
        """Add to the response history the text of a body that may be delivered compressed."""
        self._add_to_history(self.apply_response_labels(), masked)
        self.received_bytes -= len(masked)

    def _label_session(self) -> ResponseSource:
        decision, session = self.decision, self.session
        self._source = source = create_source(self.policy, decision, self._target, time.time())
        if not source.labels <= session.state.labels:
            session.add_labels(get_label_origins(source, session.id), decision.token_state)
        if source.store and not decision.preliminary:
            store_labels = self._services.shared_state.apply_store_labels(source.store, decision.token_state)
            source.labels |= store_labels
            source.has_unreviewed_writes = bool(store_labels)
        return source

    def _add_to_history(self, source: ResponseSource, masked: bytes) -> Deliverable:
        self.received_bytes += len(masked)
        self.session.response_history.add_chunk(source, masked)
        if self.meter is not None:
            self.meter.feed(masked)
        return Deliverable(masked)

    # The outcome.

    def close(self, fault: OutcomeFault | Reason | None = None) -> None:
        """Record the outcome, after those of any open children. Later calls do nothing."""
        if self._closed:
            return
        self._closed = True
        services = self._services
        services.open_actions.remove(self)
        if self._allowance:
            self._allowance.release_unused(self.sent_bytes)
        if self._parent is not None:
            self._parent._children.remove(self)
        for child in self._children.copy():
            if self._stop_refusal:
                child.stop(self._stop_refusal)
            else:
                child.close(OutcomeFault.NOT_CLOSED)
        usage, is_complete = None, fault is None
        if self.is_abandoned:
            fault = fault or OutcomeFault.AGENT_GONE
        try:
            if self.meter is not None:
                is_billed = self.sent_bytes > 0 if self.status is None else self.status < 300
                usage = self.meter.finish(is_billed=is_billed, is_complete=is_complete)
            # Some servers let a client fetch the response later by another route.
            if fault is OutcomeFault.AGENT_GONE and self._source is None:
                self._label_session()
        finally:
            digest = self._digest.hexdigest() if self._digest else None
            self.session.record_with_retry(
                events.Outcome(
                    self.seq,
                    self.status,
                    self.sent_bytes,
                    self.received_bytes,
                    fault,
                    digest,
                    self.masks.masked_count,
                    usage,
                )
            )
        services.metrics.count_outcome(self.decision, self.sent_bytes, self.received_bytes, fault)
        if self.containment.store:
            with suppress(KeyError):  # The action may have failed before `begin_store_access`.
                services.shared_state.end_store_access(self.seq)

    def stop(self, refusal: ActionRefusedError) -> None:
        """End the action from outside its front end, which is notified through `ActionClient.abort_action`."""
        if not self._closed:
            self._stop_refusal = refusal
            self.close(refusal.reason)
            self._client.abort_action(refusal)


class ResponseStream:
    """`ActionContext.deliver` for a byte stream, in which a secret can span chunks."""

    __slots__ = ("_context", "_masker")

    def __init__(self, context: ActionContext) -> None:
        self._context = context
        self._masker = StreamMasker(context.masks)

    @property
    def withheld_bytes(self) -> int:
        """How many bytes have not been returned yet, because they could be the start of a secret."""
        return self._masker.withheld_bytes

    def deliver(self, data: bytes, *, flush: bool = False) -> Deliverable:
        """Return what can be written now. Set `flush` where the upstream may wait for the agent to read all of it."""
        source = self._context.apply_response_labels()
        return self._context._add_to_history(source, self._masker.feed(data, boundary=flush))

    def finish(self, data: bytes = b"") -> Deliverable:
        """Return the rest of the stream, of which `data` is the last chunk."""
        source = self._context.apply_response_labels()
        return self._context._add_to_history(source, self._masker.finish(data))
