"""Shares the entries of the session's `VouchTable` with the other pods of each task or Job."""

from collections.abc import Callable

import msgspec

from outgate.containment.vouched_values import Role, VouchEntry, VouchTable
from outgate.wire.task_state import OVERFLOW_KIND, RESTRICTION_KIND
from outgate_sidecar.session.task_entries import TaskEntryBus

_VOUCHED_KIND = "vouched"


def publish_entry(bus: TaskEntryBus, task_id: str, entry: VouchEntry) -> None:
    if task_id:
        kind = _VOUCHED_KIND if entry.role is Role.VOUCHED else RESTRICTION_KIND
        key = b"/".join((entry.role.encode(), entry.kind.encode(), entry.digest, entry.owner))
        bus.publish(task_id, kind, key, msgspec.msgpack.encode(msgspec.structs.replace(entry, scope="")))


def share_vouched_values(table: VouchTable, bus: TaskEntryBus, get_scope: Callable[[str], str]) -> None:
    """Publish the entries of isolated tasks, and import all. `get_scope` maps a task's id to its scope in `table`."""

    def import_entry(task_id: str, _key: bytes, value: bytes) -> None:
        entry = msgspec.msgpack.decode(value, type=VouchEntry)
        table.add_entry(msgspec.structs.replace(entry, scope=get_scope(task_id)))

    table.listeners.append(lambda entry: publish_entry(bus, entry.scope, entry))
    bus.importers[_VOUCHED_KIND] = bus.importers[RESTRICTION_KIND] = import_entry
    bus.importers[OVERFLOW_KIND] = lambda task_id, _key, _value: table.closed_scopes.add(get_scope(task_id))
    bus.eviction_listeners.append(table.discard_scope)
