"""Serves sidecars' requests for the state of tasks and for shared budgets, and forwards invalidations."""

from msgspec.structs import replace

from outgate.wire import task_state as wire
from outgate_review.approvals import sanitization
from outgate_review.context import ReviewContext
from outgate_review.db import budgets, jobs, tasks
from outgate_review.db.database import ALL_TOPICS
from outgate_review.sidecars.connection import SidecarConnection


class TaskTracker:
    """Nothing is kept in memory for a task: the topic of a change names its holder."""

    def __init__(self, context: ReviewContext) -> None:
        self._database = context.database
        self._connections_by_holder: dict[str, SidecarConnection] = {}
        self._holders: dict[SidecarConnection, str] = {}
        context.database.subscribers.append(self._on_change)

    def remove_connection(self, connection: SidecarConnection) -> None:
        """The lease is left to expire, because the sidecar may not yet know that its link has ended."""
        self._connections_by_holder.pop(self._holders.pop(connection, ""), None)

    async def handle_message(self, connection: SidecarConnection, message: wire.FromSidecar) -> None:
        workload, session = connection.workload, connection.cursor.session
        reply: wire.FromReview
        async with self._database.write() as tx:
            match message:
                case wire.LeaseRequest():
                    self.remove_connection(connection)
                    if message.released:
                        await tasks.release_lease(tx, message.released)
                    if message.holder:
                        self._holders[connection] = message.holder
                        self._connections_by_holder[message.holder] = connection
                        await tasks.renew_lease(tx, message.holder)
                    reply = wire.LeaseAck(ask=message.ask)
                case wire.TaskSync():
                    id = message.task
                    if id == wire.JOB_TASK_ID:
                        id = f"job {await jobs.register_job(tx, session) or session}"
                    sync = replace(
                        message,
                        labels=sanitization.sanitize_labels(message.labels),
                        initial_labels=sanitization.sanitize_labels(message.initial_labels),
                    )
                    account = f"{workload.namespace}/{workload.service_account}"
                    reply = await tasks.synchronize_task(tx, id, account, session, sync)
                case wire.ChargeRequest():
                    reply = await budgets.apply_charges(
                        tx, workload.namespace, workload.policy, connection.job or session, message
                    )
        connection.send(reply)

    def _on_change(self, topic: str) -> None:
        if topic == ALL_TOPICS:
            for connection in self._holders:
                connection.send(wire.TaskChanged())
        elif topic.startswith(tasks.TOPIC_PREFIX):
            holder, _, task = topic.removeprefix(tasks.TOPIC_PREFIX).partition(" ")
            if holder in self._connections_by_holder:
                self._connections_by_holder[holder].send(wire.TaskChanged(task=task))
