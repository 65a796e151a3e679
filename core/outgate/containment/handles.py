"""The table from a handle (an MCP task id, request id or `requestState`) to the rule of the call that produced it.

The agent presents a handle in a later request that does not name the tool. That request is evaluated under the rule of
the original call. The table is not persisted, and a missing handle only makes a decision stricter.

Reference: HTTP / Asynchronous MCP results

`tasks/get`, `tasks/result` and `tasks/cancel` get the credential, `redact`, `wrap`, labels and `vouches` of the rule
whose call started the MCP task, and need no second approval. For an unknown task id, as after a restart of the sidecar,
they are refused: call the tool again.

A task notification or listing gets the `redact`, `wrap` and labels of its task's rule. One for an unknown task, and any
result on the session's event stream, gets those of every `mcp` rule of the host. None of these vouches. The older SSE
transport sends all results on that stream, so there one rule's `redact` needs every tool's text to be JSON.
"""

from collections import OrderedDict
from hashlib import blake2b
from typing import NamedTuple

from outgate.action import Destination

MAX_HANDLES = 4096
"""Limit: MCP task ids, request ids and request states that a session remembers.
Beyond it, the least recently used is unknown."""
MAX_RETAINED_CALL_BYTES = 4096
"""Limit: Arguments of an MCP call whose result comes through a task. Beyond it, the result vouches for nothing."""


class HandleOwner(NamedTuple):
    """`call` is the JSON of what the agent sent, which the result must not vouch for. None if it was not retained."""

    rule_name: str
    call: bytes | None


class HandleTable:
    def __init__(self) -> None:
        self._owners: OrderedDict[bytes, HandleOwner | None] = OrderedDict()

    def register(self, destination: Destination, handle: str, owner: HandleOwner) -> None:
        """A handle that was issued under two rules has no owner, and one issued for two calls retains neither."""
        key = _hash_handle(destination, handle)
        if len(owner.call or b"") > MAX_RETAINED_CALL_BYTES:
            owner = owner._replace(call=None)
        previous = self._owners.pop(key, owner)
        if previous is None or previous.rule_name != owner.rule_name:
            self._owners[key] = None
        else:
            self._owners[key] = owner if previous == owner else owner._replace(call=None)
        if len(self._owners) > MAX_HANDLES:
            self._owners.popitem(last=False)

    def get_owner(self, destination: Destination, handle: str) -> HandleOwner | None:
        return self._owners.get(_hash_handle(destination, handle))


def _hash_handle(destination: Destination, handle: str) -> bytes:
    return blake2b(f"{destination}\0{handle}".encode(errors="surrogatepass"), digest_size=24).digest()
