"""The sidecar's own requests to token endpoints. The policy names their URLs, so they do not pass the gate."""

import asyncio

from outgate.action import Destination
from outgate.model.approvals import Approvals
from outgate.model.rule import RuleSpec
from outgate.policy.findings import FindingCollector
from outgate.policy.rules import CompileContext, Rule
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.pool import ConnectionPool, PoolKey
from outgate_sidecar.http.requests import parse_request
from outgate_sidecar.http.streams import HeaderBlock, Headers, RequestHead, UpstreamStream

MAX_TOKEN_RESPONSE_BYTES = 2**20
"""Limit: A response from a token endpoint. Beyond it, the credential is unavailable."""


class _ResponseCollector:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.status = 0
        self.body = b""
        self.completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def on_head(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        self.status = status

    def on_body(self, data: bytes) -> None:
        self.body += data
        if len(self.body) > self._max_bytes:
            self.on_lost(ActionRefusedError(Reason.UPSTREAM_FAILED, f"Its response is over {self._max_bytes} bytes."))

    def on_end(self, trailers: Headers) -> None:
        if not self.completion.done():
            self.completion.set_result(None)

    def on_lost(self, error: ActionRefusedError) -> None:
        if not self.completion.done():
            self.completion.set_exception(error)

    def on_flush(self) -> None:
        pass

    def on_writable(self, writable: bool) -> None:
        pass


def _create_token_endpoint_rule(destination: Destination) -> Rule:
    """The policy names the endpoint, so like a rule's own host it may have a private address."""
    spec = RuleSpec(name="token-endpoint", hosts=(str(destination),))
    return Rule(spec, "https", CompileContext({}, Approvals()), FindingCollector(), permits=None)


async def call_token_endpoint(
    pool: ConnectionPool, rule: Rule, url: str, method: str, headers: dict[str, str], body: bytes
) -> tuple[int, bytes]:
    """Return the status and body. The endpoint's certificate may be from the CA of `rule`, or from a public CA."""
    head = RequestHead({}, len(body), not body, False)
    fields = {name.lower().encode(): value.encode() for name, value in headers.items()}
    request = parse_request(None, method, url, fields, head)
    key = PoolKey(request.destination, _create_token_endpoint_rule(request.destination), None, False, False)
    try:
        stream = await pool.dial(key, ca_rule=rule)
    except ActionRefusedError as refusal:
        if refusal.reason is not Reason.UPSTREAM_UNTRUSTED:
            raise
        stream = await pool.dial(key)
    return await fetch_response(stream, request, head, body, MAX_TOKEN_RESPONSE_BYTES)


async def fetch_response(
    stream: UpstreamStream, request: HttpAction, head: RequestHead, body: bytes, max_bytes: int
) -> tuple[int, bytes]:
    """Send one request of the sidecar's own on `stream`, close it, and return the status and body."""
    response = _ResponseCollector(max_bytes)
    try:
        stream.send_head(request, head, response)
        stream.send_body(body)
        # `send_end` is never called, so that the connection is not pooled for the agent's requests.
        stream.flush()
        await response.completion
    finally:
        stream.abort()
    return response.status, response.body
