"""A bounded cache by an event's JSON. Agents repeat their actions, and a lookup costs far less than rebuilding one."""

import msgspec

from outgate.records.entries import RecordEntry

_MAX_KEY_BYTES = 32 * 2**20
_encode = msgspec.json.Encoder().encode


def encode_event(entry: RecordEntry) -> bytes:
    return _encode(entry.event)


class EventCache[Value]:
    def __init__(self) -> None:
        self._values: dict[bytes, Value] = {}
        self._key_bytes = 0
        self.get = self._values.get

    def add(self, key: bytes, value: Value) -> None:
        self._key_bytes += len(key)
        if self._key_bytes > _MAX_KEY_BYTES:
            self._values.clear()
            self._key_bytes = len(key)
        self._values[key] = value
