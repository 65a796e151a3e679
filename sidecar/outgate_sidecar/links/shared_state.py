"""The client for state that review shares between sessions: a Job's labels and budgets, and labelled store writes.

An action on a store first subscribes to it, and a write reports the session's labels in that same message, before any
data is sent. Review then pushes the store's unreviewed writes to its subscribers, and a reader gains their labels.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from outgate import events
from outgate.action import Action
from outgate.containment import provenance
from outgate.containment.evaluation import check_counters
from outgate.containment.sensitive_redaction import redact_trace
from outgate.event_builders import format_target
from outgate.model.base import Class
from outgate.policy.decision import Decision
from outgate.protocols.registry import PROTOCOLS
from outgate.state import State
from outgate.trace import LabelSource, Trace
from outgate.wire import shared_state as wire
from outgate_sidecar.links.review import ReviewLink
from outgate_sidecar.masking.fields import mask_text_fields
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.session.session import Session

# A write that is reported this soon after a read ended may have reached the store before that read.
LATE_WRITE_SECONDS = 5.0
# A write that stays open this long is reported again when it ends: it may have been reviewed while incomplete.
LONG_WRITE_SECONDS = 5.0
# Masking reads past the truncation, so that it finds a secret that the truncation would split.
_MASKED_TEXT_BYTES = wire.MAX_WRITE_TEXT_BYTES + 16384

_decode = msgspec.json.Decoder(wire.FromReview).decode


@dataclass
class _StoreAccess:
    """One action on a store. `timestamp` is its start time while it is open, and its end time afterwards."""

    store: str
    token_state: State | None
    write: wire.StoreWrite | None
    timestamp: float
    action: Action | None = None


class SharedStateClient:
    def __init__(self, session: Session, review: ReviewLink, masks: SecretRegistry) -> None:
        self._session = session
        self._review = review
        self._masks = masks
        self.in_job = self._has_unclosed_session = False
        self._reported: tuple[object, object] | None = None
        self._request_ids = itertools.count(1)
        self._pending_request_ids: set[int] = set()
        self._writes_by_store: dict[str, tuple[wire.StoreWrite, ...]] = {}
        self._open_accesses: dict[int, _StoreAccess] = {}
        self._ended_accesses: dict[tuple[str, str], _StoreAccess] = {}
        self._unacknowledged_writes: dict[tuple[str, frozenset[str]], wire.StoreSubscription] = {}
        session.watchers.append(self._handle_state_change)

    def report_usage(self) -> None:
        """Send the session's labels, its model usage and, in a Job, its budget usage, if they have changed."""
        if not (self._review.is_up and self._session.state.workload):
            return
        report = replace(self._create_usage_report(0), model_usage=self._session.model_usage.take_unsent_rows())
        if report.model_usage or self._reported != (report.labels, report.spent):
            self._reported = report.labels, report.spent
            self._review.send_message(report)

    async def confirm_charges(self, decision: Decision) -> None:
        """Raise `ActionRefusedError` if the Job's total, with concurrent charges by other pods, exceeds a budget."""
        if self.in_job and decision.counters:
            await self._send_request(self._create_usage_report)
            check_counters(
                [replace(counter, increment=0) for counter in decision.counters],
                self._session.state,
                0,
                self._session.get_time(),
            )

    def get_subscription_key(self, decision: Decision) -> tuple[object, ...] | None:
        """Return the inputs of `subscribe_to_store`. The gate subscribes again only if they change."""
        store = self._get_store(decision)
        return (store, decision.class_, (decision.token_state or self._session.state).labels) if store else None

    async def subscribe_to_store(self, action: Action, decision: Decision) -> None:
        """Subscribe to the rule's store and fetch its unreviewed writes. Report a labelled write to it."""
        if store := self._get_store(decision):
            write = self._create_store_write(action, decision)
            subscription = wire.StoreSubscription(
                store=store, mark=write, text=self._extract_text(action) if write else None
            )
            await self._send_request(lambda request_id: replace(subscription, ask=request_id))

    def needs_write_text(self, action: Action, decision: Decision) -> bool:
        """Whether a labelled write's body must be read before it is reported. A stream may never end, so it is not."""
        labels = (decision.token_state or self._session.state).labels
        if not (self._get_store(decision) and labels and decision.class_ is not Class.READ):
            return False
        body = PROTOCOLS[action.protocol].get_body(action)
        expected_bytes = min(action.get_declared_bytes(), _MASKED_TEXT_BYTES)
        return body is not None and not body.complete and len(body.data) < expected_bytes

    def _extract_text(self, action: Action) -> wire.WriteText | None:
        body = PROTOCOLS[action.protocol].get_body(action)
        if body is None or body.encoded or not body.data:
            return None
        data = self._masks.mask(body.data[:_MASKED_TEXT_BYTES])[: wire.MAX_WRITE_TEXT_BYTES]
        return wire.WriteText(data, len(data) == len(body.data) and body.complete)

    def _get_store(self, decision: Decision) -> str | None:
        return self._session.policy.containment.by_rule[decision.rule].store

    def update_store_write(self, seq: int, action: Action, decision: Decision) -> None:
        """Report an open write again, because the session has gained labels."""
        access = self._open_accesses[seq]
        access.write = self._create_store_write(action, decision) or access.write
        self._queue_store_write(access)

    def begin_store_access(self, seq: int, store: str, action: Action, decision: Decision) -> None:
        """Track an open action on `store`. `seq` is the record number of its intent."""
        self._open_accesses[seq] = _StoreAccess(
            store, decision.token_state, self._create_store_write(action, decision), time.monotonic(), action
        )

    def end_store_access(self, seq: int) -> None:
        access, now = self._open_accesses.pop(seq), time.monotonic()
        if now > access.timestamp + LONG_WRITE_SECONDS:
            self._queue_store_write(access)
        self._ended_accesses = {
            key: ended for key, ended in self._ended_accesses.items() if now < ended.timestamp + LATE_WRITE_SECONDS
        }
        self._ended_accesses[access.store, access.token_state.scope if access.token_state else ""] = _StoreAccess(
            access.store, access.token_state, None, now
        )

    def _queue_store_write(self, access: _StoreAccess) -> None:
        """Report `access.write` without waiting. It is resent on each new connection until review acknowledges it."""
        if access.write and (key := (access.store, frozenset(access.write.labels))) not in self._unacknowledged_writes:
            self._unacknowledged_writes[key] = wire.StoreSubscription(
                ask=next(self._request_ids),
                store=access.store,
                mark=access.write,
                text=self._extract_text(access.action) if access.action else None,
            )
            self._review.send_message(self._unacknowledged_writes[key])

    def _list_recent_accesses(self) -> list[_StoreAccess]:
        recent = [
            access
            for access in self._ended_accesses.values()
            if time.monotonic() < access.timestamp + LATE_WRITE_SECONDS
        ]
        return [*self._open_accesses.values(), *recent]

    def apply_store_labels(self, store: str, token_state: State | None) -> frozenset[str]:
        """Add the labels of the unreviewed writes to `store` to the session, and return them."""
        labels = self.get_store_labels(store)
        self._session.add_labels(labels, token_state)
        return frozenset(labels)

    def get_store_labels(self, store: str) -> dict[str, LabelSource]:
        labels: dict[str, LabelSource] = {}
        for write in self._writes_by_store.get(store, ()):
            for label, source in write.labels.items():
                labels.setdefault(label, provenance.append_store_hop(source, store, write))
        return labels

    def create_trace(self, action: Action, decision: Decision, body: bytes | None = None) -> Trace:
        """Trace the action's values to their sources. Passing `body` selects the thorough search."""
        part_bodies = filter(None, (part.get_traced_body() for part in decision.parts))
        body_prefix = b"\n".join(part_bodies) or (body if body is not None else _get_body_data(action))
        # The body comes first, because it contains most of the values.
        outbound = self._masks.mask(
            body_prefix[: provenance.MAX_TRACED_TEXT_BYTES // 2] + b"\n" + action.get_traced_text()
        )
        state = decision.token_state or self._session.state
        return provenance.build_trace(
            state,
            decision,
            outbound,
            self._session.id,
            self._writes_by_store,
            thorough=body is not None,
            mask=self._masks.mask,
        )

    def _create_store_write(self, action: Action, decision: Decision) -> wire.StoreWrite | None:
        if decision.class_ is Class.READ:
            return None
        trace = self.create_trace(action, decision, _get_body_data(action))
        labels = trace.labels
        if action.duplex and decision.rule:
            response_source = LabelSource(
                f"the response to {format_target(action)[:200]}", self._session.id, time.time()
            )
            labels = dict.fromkeys(decision.rule.labels, response_source) | labels
        target = format_target(action)[:200].encode(errors="backslashreplace").decode()
        write = wire.StoreWrite(target=target, labels=labels, values=redact_trace(trace).values)
        return mask_text_fields(write, self._masks) if labels else None

    def _create_usage_report(self, request_id: int) -> wire.UsageReport:
        state = self._session.state
        if not self.in_job:
            return wire.UsageReport(ask=request_id, labels=state.origins, spent={})
        # The Job's other pods apply these to every task, so the labels of isolated tasks are omitted.
        labels = {label: source for label, source in state.origins.items() if label in state.labels}
        return wire.UsageReport(ask=request_id, labels=labels, spent=state.spent)

    async def _send_request(self, create_message: Callable[[int], wire.FromSidecar]) -> None:
        await self._review.wait_until_up()
        self._pending_request_ids.add(request_id := next(self._request_ids))
        try:
            self._review.send_message(create_message(request_id))
            await self._review.wait_until(lambda: request_id not in self._pending_request_ids)
        finally:
            self._pending_request_ids.discard(request_id)

    def handle_message(self, frame: bytes | str) -> None:
        message = _decode(frame)
        session = self._session
        if isinstance(message, wire.JobState):
            self.in_job = message.job
            self._has_unclosed_session |= message.unclosed
            session.apply_unrecorded(
                events.JobStateReceived(message.spent, message.started, message.task_key, message.workload)
            )
            session.add_labels(message.labels)
            self._handle_state_change()
        else:
            self._unacknowledged_writes = {
                key: subscription
                for key, subscription in self._unacknowledged_writes.items()
                if subscription.ask != message.ask
            }
            if message.marks is not None:
                self._handle_store_writes(message.store, message.marks)
        self._pending_request_ids.discard(message.ask)

    def _handle_store_writes(self, store: str, writes: tuple[wire.StoreWrite, ...]) -> None:
        """Apply new labels to current readers of `store`, and report again any open write that a review has cleared."""
        previous_labels, current_labels = (
            {label for write in write_list for label in write.labels}
            for write_list in (self._writes_by_store.get(store, ()), writes)
        )
        self._writes_by_store[store] = writes
        for access in self._list_recent_accesses():
            if access.store == store and current_labels - previous_labels:
                self.apply_store_labels(store, access.token_state)
            if access.store == store and access.write and not access.write.labels.keys() <= current_labels:
                self._queue_store_write(access)

    def handle_link_up(self) -> None:
        self._session.model_usage.mark_all_unsent()
        self._reported = None
        self.report_usage()
        for subscription in self._unacknowledged_writes.values():
            self._review.send_message(subscription)
        for store in {access.store for access in self._list_recent_accesses()}:
            self._review.send_message(wire.StoreSubscription(store=store))

    def _handle_state_change(self) -> None:
        session = self._session
        if self._has_unclosed_session:
            source = LabelSource("an earlier pod of this Job, which ended with its records unclosed", time=time.time())
            session.add_labels(dict.fromkeys(session.policy.containment.labels, source))
        if self._reported is None or self._reported[0] != self._create_usage_report(0).labels:
            self.report_usage()


def _get_body_data(action: Action) -> bytes:
    body = PROTOCOLS[action.protocol].get_body(action)
    return body.data if body else b""
