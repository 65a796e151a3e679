"""The policy and state that actions are evaluated against, and the methods that apply events to them."""

import errno
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from outgate import events
from outgate.containment.compiler import SENSITIVE
from outgate.containment.labelling import create_label_event
from outgate.containment.response_history import ResponseHistory
from outgate.containment.vouched_values import VouchEntry
from outgate.decide import get_session_denial
from outgate.loader.compiler import compile_policy
from outgate.model.spec import Spec
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State, apply_event
from outgate.task import Task
from outgate.trace import LabelSource
from outgate.wire.policies import SHORT_HASH_LENGTH
from outgate.wire.task_state import JOB_TASK_ID
from outgate_sidecar.event_loop import AsyncCondition, log_error
from outgate_sidecar.session.clock import SessionClock
from outgate_sidecar.session.journal import Journal
from outgate_sidecar.session.model_usage import HourlyModelUsage
from outgate_sidecar.session.refusal_recorder import RefusalRecorder
from outgate_sidecar.session.restriction_file import RestrictionFile
from outgate_sidecar.session.shared_vouching import share_vouched_values
from outgate_sidecar.session.state_file import StateFile, has_persistent_change
from outgate_sidecar.session.task_entries import TaskEntryBus
from outgate_sidecar.session.task_handles import TaskHandles

log = logging.getLogger(__name__)

# A token bucket, because all sessions share review's database.
RECORD_BURST_BYTES = 2**30
"""Limit: Burst of records from one session. Beyond it, the sustained rate applies."""
RECORD_BYTES_PER_SECOND = 2**18
"""Limit: Bytes of records a second from one session. Beyond it, actions are refused with `too-many`."""
_PASSIVE_EVENTS = frozenset({events.Restricted, events.Loaded, events.Answered, events.Dropped})


class Session:
    """A session starts with no lease, so nothing is allowed until the operator and review have both responded.

    The volume can be full, so there are two ways to record an event. `record_event` is for what has yet to happen, such
    as an intent: it either saves the state and appends the record, or raises and changes nothing. `record_with_retry`
    is for what has happened, such as a label, a revocation or an outcome: it takes effect in memory immediately, and
    failed writes are retried. Until the retry succeeds `record_event` fails, so no action starts on state that a crash
    would lose.

    `watchers` are called when the policy, a lease or persistent state changes, and `listeners` for each new record.
    """

    def __init__(self, directory: Path, task: Task) -> None:
        self.id = ""
        self.policy = compile_policy(Spec())
        self.generation = 0
        self.loaded: events.Loaded | None = None
        self._policy_hash = ""
        self.journal = Journal(directory / "journal")
        self.changed = AsyncCondition()
        self.watchers: list[Callable[[], None]] = []
        self.listeners: list[Callable[[events.Event], None]] = []
        self.is_rate_limited = False
        self.last_active_seq = self.journal.seq
        # While a link is silent, a lock may be undelivered, so no action starts. See `LinkLease`.
        self.silent_links: set[str] = set()
        self.has_unsaved_state = False
        self._unwritten_events: deque[events.Event] = deque()
        self._record_quota_bytes: float = RECORD_BURST_BYTES
        self._last_rate_sample = time.monotonic(), 0
        self.state_file = StateFile(directory)
        self.response_history = ResponseHistory()
        self.model_usage = HourlyModelUsage()
        self.task_handles = TaskHandles()
        self.task_entries = TaskEntryBus()
        share_vouched_values(self.response_history.vouched, self.task_entries, self.get_task_scope)
        self._restriction_file = RestrictionFile(directory / "restrictions", self.response_history.vouched)
        self.response_history.vouched.listeners.append(self._queue_restriction)
        self.refusals = RefusalRecorder(
            self.record_with_retry, lambda: not (self.journal.is_full or self.is_rate_limited)
        )
        saved = self.state_file.load()
        self.response_history.is_incomplete = SENSITIVE in saved.origins
        self._clock = SessionClock(directory / "clock")
        epoch = self._clock.epoch
        self.state = replace(
            saved, task=task, policy_lease=0.0, session_lease=0.0, memory=self.response_history, epoch=epoch
        )

    def record_event(self, event: events.Event) -> int:
        """Apply and record `event`, and return its `seq`. On failure, raise `ActionRefusedError` and change nothing."""
        previous_state = self.state
        self.state = apply_event(previous_state, event)
        try:
            if self.state is not previous_state or self.has_unsaved_state:
                self.save_state()
            if self._unwritten_events:
                self._append_unwritten_events()
            seq = self._append(event)
        except ActionRefusedError:
            self.state = previous_state
            with suppress(ActionRefusedError):
                self.save_state()
            raise
        if has_persistent_change(previous_state, self.state):
            self.notify_watchers()
        return seq

    def record_with_retry(self, event: events.Event) -> None:
        """Apply `event` even if it cannot be written yet. `has_unsaved_state` then says whether a crash loses it."""
        if type(event) is events.Outcome and not (self.has_unsaved_state or self._unwritten_events):
            try:  # The commonest event changes no state.
                self._append(event)
                return
            except ActionRefusedError:
                pass
        if type(event) is events.Closed:
            self.refusals.flush()
        previous_state = self.state
        self.state = apply_event(previous_state, event)
        self.has_unsaved_state |= self.state is not previous_state
        self._unwritten_events.append(event)
        if refusal := self._write_pending():
            log.error("%s", refusal.detail)
        if (
            has_persistent_change(previous_state, self.state)
            or previous_state.task_revision != self.state.task_revision
        ):
            self.notify_watchers()

    def apply_unrecorded(self, event: events.UnrecordedEvent) -> None:
        """Apply an event that has no record. Raise `ActionRefusedError` only for a charge that cannot be saved."""
        self.state = apply_event(self.state, event)
        try:
            self.save_state()
        except ActionRefusedError:
            if isinstance(event, events.Charged):
                raise

    def add_labels(self, labels: Mapping[str, LabelSource], token_state: State | None = None) -> None:
        """Add missing `labels` to the session, or only to the task of `token_state` if that task is isolated."""
        if event := create_label_event(self.state, labels, token_state):
            self.record_with_retry(event)

    def get_task_scope(self, task_id: str) -> str:
        """Return `task_id` if that task is isolated, or else the session's scope, which is an empty string."""
        return task_id if task_id != JOB_TASK_ID and self.policy.spec.session.isolation == "perTask" else ""

    def _queue_restriction(self, entry: VouchEntry) -> None:
        self.has_unsaved_state |= self._restriction_file.add_entry(entry)

    def save_state(self) -> None:
        """Raise `ActionRefusedError` unless the current state is on disk."""
        try:
            self.state_file.save(self.state)
            self._restriction_file.save()
        except OSError as error:
            self.has_unsaved_state = True
            raise _create_write_refusal(error) from None
        self.has_unsaved_state = False

    def check_record_capacity(self) -> None:
        """Raise `ActionRefusedError` if the agent must not cause another record now."""
        if self._unwritten_events:
            self._append_unwritten_events()
        if self.journal.is_full:
            raise ActionRefusedError(
                Reason.CANNOT_RECORD, "The spool of records is full. Try again when review is back."
            )
        if self.is_rate_limited:
            raise ActionRefusedError(
                Reason.TOO_MANY, "This session has exceeded its rate limit for records. Slow down."
            )

    def _write_pending(self) -> ActionRefusedError | None:
        """Try the state and the journal independently: a mapped segment can have capacity on a full volume."""
        failure = None
        try:
            if self.has_unsaved_state:
                self.save_state()
        except ActionRefusedError as refusal:
            failure = refusal
        try:
            self._append_unwritten_events()
        except ActionRefusedError as refusal:
            failure = refusal
        return failure

    def _append_unwritten_events(self) -> None:
        while self._unwritten_events:
            event = self._unwritten_events.popleft()
            try:
                self._append(event)
            except _RecordTooLargeError as refusal:
                log.error("%s", refusal.detail)
            except ActionRefusedError:
                self._unwritten_events.appendleft(event)
                raise

    def _append(self, event: events.Event) -> int:
        # The hash follows the journal's order, since an event that could not be written waits behind earlier ones.
        if type(event) is events.Intent or type(event) is events.Refused or type(event) is events.Held:
            event = replace(event, policy_hash=self._policy_hash)
        elif type(event) is events.Loaded:
            self._policy_hash = event.sha256[:SHORT_HASH_LENGTH]
        try:
            seq = self.journal.append(event)
        except OSError as error:
            raise _create_write_refusal(error) from None
        if type(event) not in _PASSIVE_EVENTS:
            self.last_active_seq = seq
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:
                log_error("a record listener failed", error)
        return seq

    def advance_time(self) -> None:
        """Advance the clock, retry failed writes, refill the record quota, and notify watchers if halted."""
        self.apply_unrecorded(events.ClockAdvanced(self._clock.advance(), self._clock.epoch))
        self._write_pending()
        now, written_bytes = time.monotonic(), self.journal.written_bytes
        (previous_time, previous_bytes), self._last_rate_sample = self._last_rate_sample, (now, written_bytes)
        refilled_bytes = self._record_quota_bytes + (now - previous_time) * RECORD_BYTES_PER_SECOND
        self._record_quota_bytes = min(RECORD_BURST_BYTES, refilled_bytes) - (written_bytes - previous_bytes)
        self.is_rate_limited = self._record_quota_bytes < 0
        self.refusals.flush_if_due()
        if self.get_halt_decision():
            self.notify_watchers()

    def load_policy(self, policy: Policy, loaded: events.Loaded) -> None:
        self.refusals.flush()  # A summary counts the refusals of one version.
        self.policy, self.loaded = policy, loaded
        self.generation = loaded.generation
        self.record_with_retry(loaded)
        self.notify_watchers()

    def renew_lease(self, leased: events.Leased) -> None:
        self.state = apply_event(self.state, leased)
        self.notify_watchers()

    def get_time(self) -> float:
        """Return the Unix time that `decide` sees, which never goes back."""
        return time.monotonic() + self.state.epoch

    def get_halt_decision(self) -> Decision | None:
        return get_session_denial(self.policy, self.state, time.monotonic())

    def notify_watchers(self) -> None:
        for watcher in self.watchers:
            try:
                watcher()
            except Exception as error:
                log_error("a state watcher failed", error)
        self.changed.notify_all()


class _RecordTooLargeError(ActionRefusedError):
    """No retry can write this record."""


def _create_write_refusal(error: OSError) -> ActionRefusedError:
    refusal_type = _RecordTooLargeError if error.errno == errno.EFBIG else ActionRefusedError
    return refusal_type(Reason.CANNOT_RECORD, f"The sidecar cannot write its records: {error.strerror}.")
