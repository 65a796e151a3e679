"""The `http_request` tool, which sends a subrequest through the same code as a proxied request."""

import string
from typing import Annotated, ClassVar
from urllib.parse import quote

from msgspec import Meta

from outgate import __version__
from outgate.pod import INTERNAL_HOST
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.task import TOKEN_HEADER
from outgate_sidecar.http.request_body import CHUNK_BYTES
from outgate_sidecar.http.requests import MAX_TARGET_BYTES, add_header, check_syntax, parse_request
from outgate_sidecar.http.streams import MAX_HEAD_BYTES, MAX_HEADERS, RequestHead
from outgate_sidecar.http.subrequest import SubrequestResult, send_subrequest
from outgate_sidecar.internal.tools.tool import (
    DEFAULT_TIMEOUT_SECONDS,
    TimeoutSeconds,
    Tool,
    ToolContext,
    ToolResult,
    encode_output,
)


class HttpRequest(Tool, frozen=True):
    """Sends one HTTP request, if the policy permits it, and returns the response. Credentials are added for you.
    Redirects are not followed. `cut` in the result means that it does not hold all of the body.
    """

    has_side_effects: ClassVar[bool] = True

    url: Annotated[str, Meta(max_length=MAX_TARGET_BYTES, description="An absolute http:// or https:// URL.")]
    method: Annotated[str, Meta(max_length=20)] = "GET"
    headers: Annotated[dict[str, str], Meta(max_length=MAX_HEADERS)] = {}  # noqa: RUF012
    body: Annotated[str, Meta(description="Text to send. Give its Content-Type in headers.")] = ""
    body_base64: Annotated[bytes, Meta(description="Bytes to send, in place of body.")] = b""
    justification: Annotated[str, Meta(description="Why you need this, for the person who may be asked.")] = ""
    timeout: TimeoutSeconds = DEFAULT_TIMEOUT_SECONDS

    def __post_init__(self) -> None:
        if self.body and self.body_base64:
            raise ValueError("give body or body_base64, not both")

    async def run(self, context: ToolContext) -> ToolResult:
        body = self.body_base64 or self.body.encode()
        try:
            action, head = self._create_request(len(body), context.token)
        except ActionRefusedError as refusal:
            context.http_services.gate.record_refusal("http", "(unreadable request)", refusal)
            raise
        chunks = (body[start : start + CHUNK_BYTES] for start in range(0, len(body), CHUNK_BYTES))
        return self._create_result(await send_subrequest(context.http_services, action, head, chunks, self.timeout))

    def _create_request(self, body_bytes: int, token: str) -> tuple[HttpAction, RequestHead]:
        headers: dict[bytes, bytes] = {}
        for name, value in self.headers.items():
            add_header(headers, name.encode().lower(), value.encode().strip(b" \t"))
        if sum(map(len, (*headers, *headers.values()))) > MAX_HEAD_BYTES:
            raise ActionRefusedError(Reason.HEAD_TOO_LARGE, f"The request's headers are over {MAX_HEAD_BYTES} bytes.")
        check_syntax(self.method.upper().encode(), headers)
        if token:
            headers[TOKEN_HEADER] = token.encode("latin-1")
        if not self.url.lower().startswith(("http://", "https://")):
            raise ActionRefusedError(Reason.MALFORMED, "The url must start with http:// or https://.")
        # The tool computes Content-Length itself, and a model cannot read a compressed body.
        headers.pop(b"content-length", None)
        headers[b"accept-encoding"] = b"identity"
        headers.setdefault(b"user-agent", f"outgate/{__version__}".encode())
        if body_bytes:
            headers[b"content-length"] = b"%d" % body_bytes
        head = RequestHead(
            {name.encode().lower(): name.encode() for name in self.headers}, body_bytes, not body_bytes, False
        )
        url = quote(self.url.partition("#")[0], safe=string.punctuation)
        action = parse_request(None, self.method.upper(), url, headers, head)
        head.justification = self.justification or head.justification
        if action.upgrade or (action.destination.host == INTERNAL_HOST and body_bytes):
            raise ActionRefusedError(
                Reason.MALFORMED, "This tool can neither open a WebSocket nor call its own server."
            )
        return action, head

    def _create_result(self, result: SubrequestResult) -> ToolResult:
        if not result.status:
            raise ActionRefusedError(
                Reason.TOO_SLOW, f"No response came in {self.timeout:g} s. The request may have been sent."
            )
        fields: dict[bytes, bytes] = {}
        for name, value in result.headers:
            add_header(fields, name.lower(), value)
        headers = {name.decode("latin-1"): value.decode(errors="replace") for name, value in fields.items()}
        content = {"status": result.status, "headers": headers, **encode_output("body", result.body, result.cut)}
        # Only outgate.internal can set this header: the relay drops an upstream's.
        return ToolResult(content | {"cut": result.cut}, is_error="outgate-reason" in headers)
