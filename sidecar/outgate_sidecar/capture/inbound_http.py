"""The reverse proxy for an inbound HTTP port: it verifies the caller, opens their task and gives the agent a handle."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from outgate.model.inbound import InboundHttp
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate.task import BAGGAGE_KEY
from outgate_sidecar.capture import conversations
from outgate_sidecar.capture.inbound_forwarding import copy_end_to_end_headers, forward_request
from outgate_sidecar.capture.oidc import InvalidTokenError, IssuerUnavailableError, TokenVerifier
from outgate_sidecar.http.quotas import ByteQuota
from outgate_sidecar.http.task_binding import split_baggage
from outgate_sidecar.links.task_cache import TaskCache
from outgate_sidecar.net.dialer import Dialer
from outgate_sidecar.session.session import Session
from outgate_sidecar.session.task_handles import InboundRequest, parse_trace_id

MAX_BODY_BYTES = 8 * 2**20
"""Limit: An inbound JSON body that the sidecar reads for its conversation or summary. Beyond it, it gets `413`."""
BODY_TIMEOUT_SECONDS = 60.0
"""Limit: The arrival of such a body. Beyond it, the request gets `408`."""
MAX_HEADER_BYTES = 32768
"""Limit: One header of an inbound request. Beyond it, the request gets `400`."""
MAX_REQUESTS_PER_PRINCIPAL = 256
"""Limit: One principal's open inbound requests to a pod. Beyond it, a request gets `429`."""
PRINCIPAL_HEADER = "Outgate-Principal"
_KEEPALIVE_SECONDS = 620  # Longer than the idle timeouts of common load balancers.


@dataclass(slots=True)
class _OpenRequest:
    listener: InboundHttp
    principal: str
    task_id: str = ""


class InboundHttpProxy:
    def __init__(
        self,
        session: Session,
        cache: TaskCache,
        memory: ByteQuota,
        policy_name: str,
        dialer: Dialer,
    ) -> None:
        self._session, self._memory, self._dialer = session, memory, dialer
        self._conversations = conversations.ConversationRegistry(session, cache, policy_name)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            max_field_size=MAX_HEADER_BYTES,
        )
        self._servers: dict[int, web.Server] = {}
        self._verifiers: dict[int, tuple[InboundHttp, TokenVerifier]] = {}
        self._open_requests: dict[asyncio.Task[Any], _OpenRequest] = {}
        cache.pins.append(lambda: {request.task_id for request in self._open_requests.values()})
        cache.stop_listeners.append(self._abort_task_requests)
        session.watchers.append(self._abort_closed_ports)

    @property
    def connection_count(self) -> int:
        return sum(len(server.connections) for server in self._servers.values())

    def create_protocol(self, port: int) -> asyncio.Protocol:
        """Return the protocol for a connection to the agent's `port`."""
        if port not in self._servers:
            self._servers[port] = web.Server(
                partial(self._handle_request, port),
                handler_cancellation=True,
                auto_decompress=False,
                access_log=None,
                max_field_size=MAX_HEADER_BYTES,
                keepalive_timeout=_KEEPALIVE_SECONDS,
            )
        return self._servers[port]()

    async def close(self) -> None:
        for server in self._servers.values():
            server.pre_shutdown()
            await server.shutdown(0.1)
        await self._http.close()

    def _get_listener(self, port: int) -> InboundHttp:
        if halt_decision := self._session.get_halt_decision():
            raise halt_decision.to_error()
        for listener in self._session.policy.spec.inbound.http:
            if listener.port == port:
                return listener
        raise ActionRefusedError(Reason.POLICY_CHANGED, f"The policy no longer serves HTTP on port {port}.")

    def _abort_closed_ports(self) -> None:
        listeners = () if self._session.get_halt_decision() else self._session.policy.spec.inbound.http
        for handler, request in self._open_requests.items():
            if request.listener not in listeners:
                handler.cancel()

    def _abort_task_requests(self, task_id: str) -> None:
        for handler, request in self._open_requests.items():
            if request.task_id == task_id:
                handler.cancel()

    async def _handle_request(self, port: int, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._serve_caller(self._get_listener(port), request)
        except InvalidTokenError as error:
            response = _create_refusal(401, "unauthenticated", f"The bearer token is refused: {error}.")
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        except IssuerUnavailableError:
            return _create_refusal(503, "issuer-unavailable", "The issuer's keys cannot be fetched. Try again later.")
        except ActionRefusedError as refusal:
            return _create_refusal(refusal.reason.status, refusal.reason, refusal.detail)

    async def _serve_caller(self, listener: InboundHttp, request: web.BaseRequest) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise InvalidTokenError("there is none in the header Authorization")
        claims = await self._get_verifier(listener).verify_token(token)
        if token in request.raw_path or not request.raw_path.startswith("/"):
            raise ActionRefusedError(Reason.MALFORMED, "The target must be a path that does not contain the token.")
        with ExitStack() as stack:
            principal = conversations.build_task(listener, claims, None).principal
            open_request = stack.enter_context(self._track_request(_OpenRequest(listener, principal)))
            body, document = await self._read_document(listener, request, stack)
            task = conversations.build_task(listener, claims, document)
            conversation_id: str | None = f"principal {listener.issuer} {principal}"
            if listener.conversation:
                conversation_id = conversations.find_conversation_id(listener.conversation, request, document)
            headers = _build_agent_headers(request, token, principal)
            if conversation_id is not None:
                task_id = await self._conversations.open_conversation(listener, conversation_id, task)
                open_request.task_id = task_id
                inbound_request = InboundRequest(
                    task_id, parse_trace_id(headers["traceparent"]), Secret(token.encode())
                )
                handle = stack.enter_context(self._session.task_handles.issue_handle(inbound_request))
                headers["baggage"] = ",".join(filter(None, (f"{BAGGAGE_KEY}={handle}", headers.get("baggage"))))
            del document
            self._get_listener(listener.port)
            return await forward_request(self._http, request, listener.port, headers, body)

    @contextmanager
    def _track_request(self, request: _OpenRequest) -> Iterator[_OpenRequest]:
        if (
            sum(other.principal == request.principal for other in self._open_requests.values())
            >= MAX_REQUESTS_PER_PRINCIPAL
        ):
            raise ActionRefusedError(Reason.TOO_MANY, f"The caller has {MAX_REQUESTS_PER_PRINCIPAL} open requests.")
        handler = asyncio.current_task()
        assert handler
        self._open_requests[handler] = request
        try:
            yield request
        finally:
            del self._open_requests[handler]

    def _get_verifier(self, listener: InboundHttp) -> TokenVerifier:
        if listener.port not in self._verifiers or self._verifiers[listener.port][0] != listener:
            self._verifiers[listener.port] = (
                listener,
                TokenVerifier(listener, lambda: self._session.policy, self._dialer),
            )
        return self._verifiers[listener.port][1]

    async def _read_document(
        self, listener: InboundHttp, request: web.BaseRequest, stack: ExitStack
    ) -> tuple[bytes | None, Any]:
        """Return the body and its JSON, or `(None, None)` if the body is not needed and can be streamed."""
        has_id_field = bool(listener.conversation and listener.conversation.body)
        if not request.body_exists or not (has_id_field or (listener.summary and "json" in request.content_type)):
            return None, None
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.content.iter_any():
                    if len(body) + len(chunk) > MAX_BODY_BYTES:
                        raise ActionRefusedError(Reason.TOO_LARGE, f"The body is over {MAX_BODY_BYTES} bytes.")
                    self._memory.acquire(len(chunk))
                    body += chunk
            return bytes(body), conversations.parse_document(bytes(body))
        except TimeoutError:
            raise ActionRefusedError(Reason.TOO_SLOW, f"The body took over {BODY_TIMEOUT_SECONDS:.0f} s.") from None
        except ValueError, RecursionError:
            if has_id_field:
                raise ActionRefusedError(Reason.MALFORMED, "The body must be JSON with no repeated key.") from None
            return bytes(body), None
        finally:
            stack.callback(self._memory.release, len(body))


def _build_agent_headers(request: web.BaseRequest, token: str, principal: str) -> CIMultiDict[str]:
    """Omit each header that has the token, since a gateway may copy it, and each that only the sidecar may set."""
    headers = CIMultiDict(
        (name, value)
        for name, value in copy_end_to_end_headers(request.headers).items()
        if token not in value and not name.lower().replace("_", "-").startswith(("outgate-", "authorization"))
    )
    if baggage := split_baggage(",".join(headers.popall("baggage", ())))[1]:
        headers["baggage"] = baggage
    traceparent = ",".join(headers.popall("traceparent", ()))
    if not parse_trace_id(traceparent):
        traceparent = f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"
    headers["traceparent"] = traceparent
    headers[PRINCIPAL_HEADER] = quote(principal, safe="@:|+=/")
    return headers


def _create_refusal(status: int, reason: str, detail: str) -> web.Response:
    return web.json_response({"reason": reason, "detail": detail}, status=status, headers={"Outgate-Reason": reason})
