"""The sidecar's own reads and dry runs of the Kubernetes object that an agent's request addresses.

Each is an action of class `read` under the rule of that request. So it is recorded before it is sent, uses that rule's
credential, and ends on a lock. The agent never sees a response, so none adds a label.
"""

import asyncio
import json
import re
from dataclasses import dataclass
from hashlib import sha256
from time import monotonic
from typing import Any
from urllib.parse import urlencode

from outgate.decide import decide
from outgate.model.base import Effect
from outgate.protocols.http.action import AUTHENTICATION_HEADERS, HttpAction
from outgate.protocols.http.matchers.body import read_query
from outgate.protocols.http.matchers.kubernetes_operations import get_field
from outgate.protocols.http.matchers.kubernetes_requests import KubernetesRequest
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError, Reason
from outgate.task import TOKEN_HEADER
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.gate.client import ActionClient, DraftOrigin, HeldBody
from outgate_sidecar.gate.gate import Gate
from outgate_sidecar.http.outgoing import build_outgoing_request
from outgate_sidecar.http.pool import ConnectionPool, PoolKey
from outgate_sidecar.http.streams import RequestHead
from outgate_sidecar.http.token_client import fetch_response

LOOKUP_TIMEOUT_SECONDS = 5.0
"""Limit: Each read or dry run for a Kubernetes card or operation. Beyond it, the card has no diff, or the operation is
refused with `upstream-failed`.
"""
MAX_OBJECT_BYTES = 4 * 2**20
"""Limit: A Kubernetes object, or the list of its revisions, in such a read. Beyond it, the same applies."""

# With no escape or dot segment, the API server and the matcher read the same object from the path.
_LITERAL_PATH = re.compile(r"(?:/\w[\w.:-]*+)++", re.ASCII)
_COPIED_HEADERS = AUTHENTICATION_HEADERS | {TOKEN_HEADER, b"host"}
_BODY_HEADERS = frozenset({b"content-type", b"content-encoding", b"content-length"})


class _Lookup(ActionClient):
    """One request, and the gate's client for it."""

    def __init__(self, pool: ConnectionPool, action: HttpAction, origin: DraftOrigin | None) -> None:
        self._pool, self._action, self.origin = pool, action, origin
        self._transfer: asyncio.Task[bytes] | None = None

    async def read_held_body(self) -> HeldBody:
        return HeldBody(sha256(self._action.body).digest(), len(self._action.body))

    def abort_action(self, refusal: ActionRefusedError) -> None:
        if self._transfer:
            self._transfer.cancel()

    async def fetch_document(self, gate: Gate) -> tuple[int | None, Any]:
        """Return the status and the decoded body of the response."""
        with await gate.admit(self._action, self) as context:
            context.is_sending = False
            self._transfer = asyncio.create_task(self._send_request(context))
            try:
                await asyncio.wait([self._transfer], timeout=LOOKUP_TIMEOUT_SECONDS)
            finally:
                self._transfer.cancel()
            context.check_open()
            try:
                return context.status, json.loads(self._transfer.result())
            except asyncio.InvalidStateError, ValueError:
                raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The API server sent no JSON in time.") from None

    async def _send_request(self, context: ActionContext) -> bytes:
        body = context.send(self._action.body)
        head = RequestHead({}, len(body), not body, False)
        outgoing = await build_outgoing_request(self._action, head, context, self)
        if outgoing.replacement_body:
            body = outgoing.replacement_body.reveal()
        key = PoolKey(self._action.destination, context.decision.rule, outgoing.certificate, False, False)
        stream = await self._pool.dial(key)
        context.status, response = await fetch_response(stream, outgoing.request, head, body, MAX_OBJECT_BYTES)
        context.received_bytes = len(response)
        return response


@dataclass(frozen=True)
class ObjectClient:
    """`action` is the agent's complete request, and `rule` matches it. A failure raises `ActionRefusedError`."""

    gate: Gate
    pool: ConnectionPool
    origin: DraftOrigin | None
    rule: CompiledHttpRule
    action: HttpAction

    @property
    def _path(self) -> str:
        return self.action.target.partition("?")[0]

    async def fetch_states(self, request: KubernetesRequest) -> tuple[Any, Any]:
        """Return the live object, or None if there is none, and the result of the dry run."""
        if not _LITERAL_PATH.fullmatch(self._path) or not request.supports_dry_run:
            raise ActionRefusedError(Reason.UNINSPECTABLE, "Only a built-in resource is certain to honour a dry run.")
        if self.rule.credential and self.rule.credential.approval == "everyUse":
            raise ActionRefusedError(Reason.UNINSPECTABLE, "A dry run would use the credential without approval.")
        live = await self._fetch_json("GET", self._path) if request.name else None
        query = urlencode(read_query(self.action).get_unambiguous_values(None) | {"dryRun": "All"})
        return live, await self._fetch_json(self.action.method, f"{self._path}?{query}")

    async def fetch_revisions(self, live: Any) -> Any:
        resource = "replicasets" if live["kind"] == "Deployment" else "controllerrevisions"
        labels = get_field(live, ("spec", "selector", "matchLabels")) or {}
        query = urlencode({"labelSelector": ",".join(f"{name}={value}" for name, value in labels.items())})
        revisions = await self._fetch_json("GET", f"{self._path.rsplit('/', 2)[0]}/{resource}?{query}")
        return get_field(revisions, ("items",)) or ()

    async def _fetch_json(self, method: str, target: str) -> Any:
        """Return the response, or None for a GET of a missing object. Any other method sends the agent's body."""
        action, is_read = self.action, method == "GET"
        names = _COPIED_HEADERS if is_read else _COPIED_HEADERS | _BODY_HEADERS
        headers = {name: value for name, value in action.headers.items() if name in names}
        headers |= {b"accept": b"application/json", b"user-agent": b"outgate"}
        lookup = HttpAction(action.destination, method, target, headers, lookup_rule=self.rule.name)
        if not is_read:
            lookup.body, lookup.restored_body = action.body, action.restored_body
        session = self.gate.session
        decision = decide(session.policy, session.state, lookup, monotonic())
        if decision.effect is Effect.APPROVE and decision.reason is not Reason.SESSION_NEEDS_APPROVAL:
            raise ActionRefusedError(decision.reason, f"A dry run would send the data unapproved. {decision.detail}")
        status, document = await _Lookup(self.pool, lookup, self.origin).fetch_document(self.gate)
        if status == 404 and is_read:
            return None
        if status is None or status >= 300:
            # The server's message can quote the object, and this text may reach the agent.
            subject = "a read of the live state" if is_read else "a dry run of this request"
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, f"The API server answered {status} to {subject}.")
        return document
