"""The exchange of a task's entries, such as vouched values, between the sidecar's components and other pods."""

from collections.abc import Callable

from outgate.wire.task_state import TaskEntry


class TaskEntryBus:
    """An importer receives a task id, a key and a value. It may see an entry again, and must not publish."""

    def __init__(self) -> None:
        self.importers: dict[str, Callable[[str, bytes, bytes], None]] = {}
        self.subscribers: list[Callable[[str, TaskEntry], None]] = []
        self.eviction_listeners: list[Callable[[str], None]] = []

    def publish(self, task_id: str, kind: str, key: bytes, value: bytes) -> None:
        """Share an entry without waiting. Do nothing if `task_id` is empty."""
        for subscriber in self.subscribers if task_id else ():
            subscriber(task_id, TaskEntry(kind, key, value))

    def import_entry(self, task_id: str, entry: TaskEntry) -> None:
        if importer := self.importers.get(entry.kind):
            importer(task_id, entry.key, entry.value)
