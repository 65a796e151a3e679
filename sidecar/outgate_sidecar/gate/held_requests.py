"""Saves the request that a card shows, and substitutes it for the repeat that uses its approval.

A repeat matches an approval although its trace ids, key order or multipart boundary differ. The approver saw none of
that, so the held headers and body are sent. They are on disk, because an approval survives a restart of the sidecar.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from outgate.action import Action, ActionPart
from outgate.protocols.http.action import WEBSOCKET_KEY, HttpAction
from outgate.protocols.http.canonical import merge_identifiers
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.atomic_write import write_atomically
from outgate_sidecar.gate.client import ActionClient

MAX_HELD_BYTES = 64 * 2**20
"""Limit: Held bodies that one session saves for repeats. Beyond it, a repeat must have the same bytes."""


class _HeldRequest(msgspec.Struct):
    """`body` is None if the approval is bound to the body's exact bytes."""

    headers: dict[bytes, bytes]
    body: bytes | None


class HeldRequests:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self._directory = directory
        self._sizes = {path.name: path.stat().st_size for path in directory.iterdir()}

    def has_capacity(self, body_size: int) -> bool:
        return sum(self._sizes.values()) + body_size <= MAX_HELD_BYTES

    def save(self, approval_id: str, action: Action, body: bytes | None) -> None:
        """Raise `OSError` if the file cannot be written."""
        if isinstance(action, HttpAction):
            self.import_request(approval_id, msgspec.msgpack.encode(_HeldRequest(action.headers, body)))

    def export_request(self, approval_id: str, max_bytes: int) -> bytes | None:
        """Return the saved request, which is empty for other protocols than HTTP, or None if it is over `max_bytes`."""
        if approval_id not in self._sizes:
            return b""
        return (self._directory / approval_id).read_bytes() if self._sizes[approval_id] <= max_bytes else None

    def import_request(self, approval_id: str, data: bytes) -> None:
        """Raise `OSError` if the file cannot be written."""
        self._sizes[approval_id] = len(data)
        write_atomically(self._directory / approval_id, data)

    def restore(
        self, approval_id: str, action: Action, parts: Sequence[ActionPart], body: bytes | None, client: ActionClient
    ) -> None:
        """Replace the headers and body of `action`. `body` is its complete body, if that has a canonical form."""
        if not isinstance(action, HttpAction):
            return
        try:
            held = msgspec.msgpack.decode((self._directory / approval_id).read_bytes(), type=_HeldRequest)
        except OSError, msgspec.DecodeError:
            detail = "The sidecar cannot read the request that was approved, so nothing was sent."
            raise ActionRefusedError(Reason.CANNOT_RECORD, detail) from None
        if action.has_websocket_nonce():
            held.headers[WEBSOCKET_KEY] = action.headers[WEBSOCKET_KEY].strip()
        if held.body is None or body is None:
            action.headers = held.headers
            return
        merged = merge_identifiers(
            replace(action, headers=held.headers, body=held.body), replace(action, body=body), parts
        )
        action.headers = merged.headers
        if merged.body != body:
            client.replace_body(merged.body)

    def prune(self, live_approval_ids: Iterable[str]) -> None:
        """Delete the request of every other approval."""
        for approval_id in self._sizes.keys() - set(live_approval_ids):
            (self._directory / approval_id).unlink(missing_ok=True)
            del self._sizes[approval_id]
