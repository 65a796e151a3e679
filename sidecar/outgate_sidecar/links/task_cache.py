"""This pod's copies of the tasks that review keeps. `outgate.wire.task_state` describes the protocol.

Each task has at most one worker, which makes all of its round trips. Callers state what they need in its `_CachedTask`
and wait for the worker, so concurrent actions share a round trip, and replies are applied in order.

Reference: Containment / Tasks on several replicas

A sidecar caches a task under a three-second lease, so a read needs no round trip to review. Before it sends an action
whose response adds a label, every other pod that has the task takes that label or loses its lease. So a pod that dies
delays its tasks' next label by up to four seconds. The parallel pods of a Job share labels in the same way.

A repeat of a held action finds the same card on any pod, and uses its approval once. Under `isolation: perTask`,
pending approvals and floods of cards are counted for each task.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field

import msgspec

from outgate import events
from outgate.containment.compiler import SENSITIVE
from outgate.reasons import ActionRefusedError, Reason
from outgate.task import Task
from outgate.trace import LabelSource
from outgate.wire import task_state as wire
from outgate_sidecar.event_loop import AsyncCondition, log_error
from outgate_sidecar.links.task_link import RENEWAL_INTERVAL_SECONDS, TaskLink
from outgate_sidecar.session.session import Session

MAX_CACHED_TASKS = 4096
"""Limit: Idle tasks that a sidecar caches. Beyond it, the least recently used is fetched again on its next use."""
TASK_TIMEOUT_SECONDS = 10.0
"""Limit: An action's wait for its task's state. Beyond it, the action is refused with `review-unavailable`."""
TASK_RETENTION_DAYS = 30
"""Limit: Days for which review keeps an idle conversation. Beyond it, its id starts a new task, for any principal."""
CONVERSATION_ENTRY_KIND = "conversation"
_IDLE_SECONDS = 3600.0
# Most Jobs have one pod, which should not renew a lease that it does not use.
_JOB_IDLE_SECONDS = 5.0
_MAX_POLL_SECONDS = 0.25


@dataclass(slots=True, eq=False)
class _CachedTask:
    """`holder` is the lease under which the copy was loaded, or None if it is stale.

    `reported_labels` are this pod's own. They become `settled_labels` once every other pod has them, and
    `restriction_barrier` is the barrier that gives them its newest restriction. See `TaskSync` for `initial_labels`.
    """

    id: str
    expires: float
    last_used: float
    owner: str = ""
    holder: str | None = None
    needs_load: bool = False
    needs_entries: bool = False
    invalidation_count: int = 0
    reported_labels: Mapping[str, LabelSource] = field(default_factory=dict)
    settled_labels: frozenset[str] = frozenset()
    unsent_entries: list[wire.TaskEntry] = field(default_factory=list)
    initial_labels: Mapping[str, LabelSource] = field(default_factory=dict)
    restriction_barrier: int = 0
    requested_barrier: int = 0
    started_barrier: int = 0
    settled_barrier: int = 0
    worker: asyncio.Task[None] | None = None
    error: ActionRefusedError | None = None
    changed: AsyncCondition = field(default_factory=AsyncCondition)


class TaskCache:
    """`pins` return the ids of tasks that are in use. `stop_listeners` get the id of a task that ends or is revoked."""

    def __init__(self, session: Session, link: TaskLink) -> None:
        self.pins: list[Callable[[], Collection[str]]] = []
        self.stop_listeners: list[Callable[[str], None]] = []
        self._session, self._link = session, link
        self._tasks: dict[str, _CachedTask] = {}
        self._is_importing = False
        link.on_changed = self._invalidate_task
        session.listeners.append(self._report_recorded_labels)
        session.task_entries.subscribers.append(self._queue_entry)
        session.task_entries.importers[CONVERSATION_ENTRY_KIND] = lambda task_id, _, value: session.apply_unrecorded(
            events.ConversationUpdated(task_id, msgspec.json.decode(value, type=Task))
        )

    def is_current(self, task_id: str) -> bool:
        if task := self._tasks.get(task_id):
            task.last_used = time.monotonic()
            return task.holder == self._link.get_holder()
        return False

    async def load_task(self, task_id: str, expires: float = 0.0, owner: str = "") -> str:
        """Wait until the copy is current, and return the task's owner. A task that has none gets `owner`."""
        while not self.is_current(task_id):
            task = self._get_task(task_id, expires)
            task.owner, task.needs_load = task.owner or owner, True
            await self._wait_for_worker(task, lambda task: not task.needs_load)
        return self._tasks[task_id].owner

    def propose_labels(self, task_id: str, expires: float, get_labels: Callable[[], Mapping[str, LabelSource]]) -> None:
        """Let the first load of an uncached task also be the barrier for its first labels."""
        if task_id not in self._tasks:
            self._get_task(task_id, expires).initial_labels = get_labels()

    def find_restriction_barrier(self, task_id: str) -> Awaitable[None] | None:
        """Return a wait until every other pod has the restrictions that this pod has published, unless they do."""
        task = self._tasks.get(task_id)
        if task is None or task.settled_barrier >= (barrier := task.restriction_barrier):
            return None
        return self._wait_for_worker(task, lambda task: task.settled_barrier >= barrier)

    def get_settled_labels(self, task_id: str) -> frozenset[str]:
        return self._tasks[task_id].settled_labels if task_id in self._tasks else frozenset()

    async def run_barrier(self, task_id: str, labels: Mapping[str, LabelSource], *, collects: bool = False) -> None:
        """Wait until every other pod has `labels`. With `collects`, also import the entries that they have published.

        `labels` do not apply on this pod until a response adds them, so that an action is not held by its own label.
        """
        task = self._get_task(task_id)
        task.reported_labels = {**labels, **task.reported_labels}
        task.needs_entries |= collects
        barrier = task.requested_barrier = task.requested_barrier + 1
        await self._wait_for_worker(task, lambda task: task.settled_barrier >= barrier)

    def notify_other_pods(self, task_id: str) -> None:
        """Start a barrier without waiting for it."""
        task = self._get_task(task_id)
        task.requested_barrier += 1
        self._start_worker(task)

    def _get_task(self, task_id: str, expires: float = 0.0) -> _CachedTask:
        """A task with no `expires` is retained until the end of a day, so that using it rarely changes its row."""
        if task_id not in self._tasks:
            expires = expires or (self._session.get_time() // 86400 + 1 + TASK_RETENTION_DAYS) * 86400
            self._tasks[task_id] = _CachedTask(task_id, expires, time.monotonic())
        return self._tasks[task_id]

    def _queue_entry(self, task_id: str, entry: wire.TaskEntry) -> None:
        task = self._get_task(task_id)
        task.unsent_entries.append(entry)
        if len(task.unsent_entries) > 2 * (wire.MAX_TASK_ENTRIES + wire.MAX_TASK_RESTRICTIONS):
            task.unsent_entries = list(wire.merge_entries(*task.unsent_entries))
        self.notify_other_pods(task_id)
        if entry.kind == wire.RESTRICTION_KIND:
            task.restriction_barrier = task.requested_barrier

    def _report_recorded_labels(self, event: events.Event) -> None:
        """Share a label that was not known before its action was sent, such as that of a late write to a store."""
        if type(event) is events.Labelled and event.task and not self._is_importing:
            task = self._get_task(event.task, event.expires)
            if not event.labels.keys() <= task.reported_labels.keys():
                task.reported_labels = {**event.labels, **task.reported_labels}
                self.notify_other_pods(task.id)

    def _invalidate_task(self, task_id: str) -> None:
        if not task_id:
            self.invalidate_all()
        elif task := self._tasks.get(task_id):
            task.holder, task.needs_load = None, True
            task.invalidation_count += 1
            self._start_worker(task)
        else:
            self._link.release_task(task_id)

    def invalidate_all(self) -> None:
        self._link.invalidate_lease()
        self._reload_pinned_tasks()

    def _reload_pinned_tasks(self) -> set[str]:
        """Keep the tasks that are in use current, so that a revocation reaches their open actions."""
        pinned_ids = {task_id for get_ids in self.pins for task_id in get_ids()}
        for task_id in pinned_ids:
            if (task := self._tasks.get(task_id)) and not self.is_current(task_id):
                task.needs_load = True
                self._start_worker(task)
        return pinned_ids

    async def _wait_for_worker(self, task: _CachedTask, is_done: Callable[[_CachedTask], bool]) -> None:
        task.error = None
        self._start_worker(task)
        await task.changed.wait_until(lambda: task.error or is_done(task), TASK_TIMEOUT_SECONDS)
        if error := task.error:
            raise ActionRefusedError(error.reason, error.detail)
        if not is_done(task):
            raise ActionRefusedError(Reason.REVIEW_UNAVAILABLE, "The task's state is unavailable. Try again later.")

    def _start_worker(self, task: _CachedTask) -> None:
        task.worker = task.worker or asyncio.create_task(self._run_worker(task))

    async def _run_worker(self, task: _CachedTask) -> None:
        delay_seconds = 0.001
        try:
            while task.needs_load or task.settled_barrier < task.requested_barrier:
                try:
                    is_blocked = not await self._synchronize(task)
                except Exception as error:
                    if not isinstance(error, ActionRefusedError):
                        log_error("cannot synchronize a task", error)
                        error = ActionRefusedError(Reason.INTERNAL, "The sidecar could not load the task's state.")
                    task.error, task.needs_load, is_blocked = error, False, True
                task.changed.notify_all()
                if is_blocked:
                    await asyncio.sleep(delay_seconds)
                    delay_seconds = min(2 * delay_seconds, _MAX_POLL_SECONDS)
        finally:
            task.worker = None

    async def _synchronize(self, task: _CachedTask) -> bool:
        """Make one round trip. Return False if a barrier is still waiting for another pod."""
        holder = await self._link.acquire_lease()
        barrier, invalidation_count = task.requested_barrier, task.invalidation_count
        sync = wire.TaskSync(
            task=task.id,
            holder=holder,
            mode="update" if task.holder == holder else "load",
            expires=task.expires,
            owner=task.owner,
            labels=dict(task.reported_labels),
            initial_labels=dict(task.initial_labels),
            entries=wire.merge_entries(*task.unsent_entries),
            starts_barrier=barrier > task.started_barrier,
            needs_entries=task.needs_entries or task.holder != holder,
        )
        task.unsent_entries, task.initial_labels = [], {}
        try:
            snapshot = await self._link.send_request(sync, wire.TaskSnapshot)
        except BaseException:
            task.unsent_entries[:0] = sync.entries
            raise
        shared_labels = frozenset(sync.labels)
        if snapshot.has_initial_labels:
            task.reported_labels = {**sync.initial_labels, **task.reported_labels}
            shared_labels = shared_labels.union(sync.initial_labels)
        self._apply_snapshot(task, snapshot)
        task.started_barrier = barrier
        if invalidation_count == task.invalidation_count:
            task.holder, task.needs_load = holder, False
        if snapshot.is_settled:
            task.settled_barrier, task.settled_labels = barrier, shared_labels
        if task.settled_barrier == task.requested_barrier:
            task.needs_entries = False
        return task.settled_barrier == barrier

    def _apply_snapshot(self, task: _CachedTask, snapshot: wire.TaskSnapshot) -> None:
        session, is_job = self._session, task.id == wire.JOB_TASK_ID
        # A label that only this pod has reported applies when its response arrives. A session persists its own labels.
        pending = {label for label in snapshot.own_labels if is_job or label in task.reported_labels}
        labels = {label: source for label, source in snapshot.labels.items() if label not in pending}
        is_isolated = bool(session.get_task_scope(task.id))
        present = session.state.get_task_labels(task.id) if is_isolated else session.state.labels
        task.owner = snapshot.owner
        self._is_importing = True
        try:
            if missing := {label: source for label, source in labels.items() if label not in present}:
                # This pod has not indexed the sensitive response, so signals must assume any identifier is from it.
                if SENSITIVE in missing and missing[SENSITIVE].session != session.id:
                    session.response_history.is_incomplete = True
                session.record_with_retry(
                    events.Labelled(missing, task.id, task.expires) if is_isolated else events.Labelled(missing)
                )
        finally:
            self._is_importing = False
        if not is_job:
            session.apply_unrecorded(events.TaskUpdated(task.id, task.expires, snapshot.status))
        for entry in wire.merge_entries(*snapshot.entries, *task.unsent_entries) if snapshot.entries else ():
            session.task_entries.import_entry(task.id, entry)
        for listener in self.stop_listeners if snapshot.status != "active" else ():
            listener(task.id)

    async def run(self) -> None:
        """Renew the lease while any task is cached, and evict idle tasks."""
        while True:
            await asyncio.sleep(RENEWAL_INTERVAL_SECONDS)
            if self._tasks:
                self._evict_tasks(self._reload_pinned_tasks())
                await self._link.renew_lease()

    def _evict_tasks(self, pinned_ids: Collection[str]) -> None:
        now, excess_count = time.monotonic(), len(self._tasks) - MAX_CACHED_TASKS
        idle_tasks = [task for task in self._tasks.values() if task.worker is None and task.id not in pinned_ids]
        if excess_count > 0:
            idle_tasks.sort(key=lambda task: task.last_used)
        for index, task in enumerate(idle_tasks):
            idle_seconds = _JOB_IDLE_SECONDS if task.id == wire.JOB_TASK_ID else _IDLE_SECONDS
            if index < excess_count or now > task.last_used + idle_seconds:
                del self._tasks[task.id]
                self._session.apply_unrecorded(events.TaskEvicted(task.id))
                for listener in self._session.task_entries.eviction_listeners:
                    listener(task.id)

    async def wait_until_synchronized(self) -> None:
        if workers := [task.worker for task in self._tasks.values() if task.worker]:
            await asyncio.wait(workers)

    def close(self) -> None:
        for task in self._tasks.values():
            if task.worker:
                task.worker.cancel()
        self._link.release_lease()
