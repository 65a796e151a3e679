"""Builds the request that is sent upstream: the agent's request, with the credential in place of the agent's own.

The agent's action never contains a secret. Nor do the bytes that pass through `ActionContext.send`, whose digest is
recorded: a secret in a body or a message is added after that, by the sink that writes upstream.
"""

from hashlib import sha256
from typing import cast

import msgspec

from outgate.protocols.http.action import AUTHENTICATION_HEADERS, HttpAction
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.secret import Secret
from outgate.task import TOKEN_HEADER
from outgate_sidecar.credentials.grant import HttpGrant
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.gate.client import ActionClient
from outgate_sidecar.http.model_calls import add_stream_options
from outgate_sidecar.http.principal_header import get_principal_headers, set_principal_header
from outgate_sidecar.http.scrubbing.scrubber import DIGEST_HEADERS
from outgate_sidecar.http.streams import RequestHead, UpstreamStream

_STRIPPED_HEADERS = frozenset({TOKEN_HEADER})
_STRIPPED_HEADERS_WITH_CREDENTIAL = AUTHENTICATION_HEADERS | _STRIPPED_HEADERS


class _ReplacementBodySink:
    """Discards the agent's body, and writes `body` at its end."""

    def __init__(self, upstream: UpstreamStream, body: bytes) -> None:
        self._upstream, self._body = upstream, body

    def send_body(self, data: bytes) -> None:
        pass

    def flush(self) -> None:
        pass

    def send_end(self, trailers: object = ()) -> None:
        self._upstream.send_body(self._body)
        self._upstream.send_end()


class OutgoingRequest(msgspec.Struct, frozen=True, gc=False):
    request: HttpAction
    certificate: Secret | None = None
    replacement_body: Secret | None = None
    message_grant: HttpGrant | None = None

    def create_body_sink(self, upstream: UpstreamStream) -> UpstreamStream:
        """The result has only the methods that write a body."""
        if self.message_grant is not None:
            from outgate_sidecar.http.websocket_messages import MessageEditingSink

            return cast(UpstreamStream, MessageEditingSink(upstream, self.message_grant.edit_message))
        if self.replacement_body is not None:
            return cast(UpstreamStream, _ReplacementBodySink(upstream, self.replacement_body.reveal()))
        return upstream


async def build_outgoing_request(
    action: HttpAction, head: RequestHead, context: ActionContext, client: ActionClient
) -> OutgoingRequest:
    """If the body changes, `head` is updated to describe the new one."""
    certificate = context.grant.certificate if isinstance(context.grant, HttpGrant) else None
    if context.issued_tokens and (issued_grant := context.issued_tokens.find_grant(action, context.policy)):
        context.set_grant(issued_grant)
    grant, rule = context.grant, context.decision.rule
    editor = rule.body_editor if isinstance(rule, CompiledHttpRule) else None
    stream_options = context.decision.model_call and context.decision.model_call.stream_options
    if (
        grant is None
        and not stream_options
        and editor is None
        and action.restored_body is None
        and TOKEN_HEADER not in action.headers
        and not get_principal_headers(context.policy)
    ):
        return OutgoingRequest(action)
    headers = action.headers.copy()
    for name in (_STRIPPED_HEADERS_WITH_CREDENTIAL if grant else _STRIPPED_HEADERS).intersection(headers):
        del headers[name]
    if get_principal_headers(context.policy):
        set_principal_header(headers, context)
    request = HttpAction(action.destination, action.method, action.target, headers, b"", True, action.upgrade)
    grant = grant if isinstance(grant, HttpGrant) else HttpGrant()

    if body := action.restored_body:
        _describe_new_body(request, head, body.reveal())
    elif stream_options or (grant.edits_body and not action.upgrade) or (editor and editor.needs_body(action)):
        while not action.complete:
            await client.read_more_body()
        edited = editor.edit_request(action) if editor else action
        if stream_options:
            request.headers.pop(b"content-encoding", None)
        edited_body = grant.edit_body(
            request, add_stream_options(edited, stream_options) if stream_options else edited.body
        )
        if edited_body != action.body:
            body = Secret(edited_body)
            _describe_new_body(request, head, edited_body)
    digest = None
    if grant.needs_digest(request):
        digest = sha256(body.reveal()).digest() if body else (await client.read_held_body()).sha256
    grant.attach(request, digest)
    return OutgoingRequest(request, certificate, body, grant if grant.edits_messages and action.upgrade else None)


def _describe_new_body(request: HttpAction, head: RequestHead, body: bytes) -> None:
    head.length, head.bodiless = len(body), False
    request.headers[b"content-length"] = b"%d" % len(body)
    for name in (*DIGEST_HEADERS, b"x-amz-content-sha256"):
        request.headers.pop(name, None)
