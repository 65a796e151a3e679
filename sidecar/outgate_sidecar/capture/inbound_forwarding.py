"""Forwards one inbound HTTP request or WebSocket to the agent, and streams the response to the caller."""

import asyncio
from collections.abc import Mapping

import aiohttp
from aiohttp import WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.http.streams import HOP_BY_HOP

MAX_WEBSOCKET_MESSAGE_BYTES = 4 * 2**20
"""Limit: One message on an inbound WebSocket. Beyond it, the WebSocket is closed."""

_SINGLE_HOP_HEADERS = frozenset({*(name.decode() for name in HOP_BY_HOP), "expect", "te"})
_AUTOMATIC_HEADERS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")

type _WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def copy_end_to_end_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """Headers that `Connection` names are kept, so that a caller cannot hide one that the sidecar has read."""
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _SINGLE_HOP_HEADERS)


async def forward_request(
    http: aiohttp.ClientSession, request: web.BaseRequest, port: int, headers: CIMultiDict[str], body: bytes | None
) -> web.StreamResponse:
    """Return once the response has ended. If `body` is None, the request's own is streamed."""
    # Connect to the pod IP, as servers tend to trust loopback.
    origin = URL.build(scheme="http", host=request.get_extra_info("sockname")[0], port=port)
    url = URL(f"{origin}{request.raw_path}", encoded=True)
    response = web.StreamResponse()
    try:
        if web.WebSocketResponse().can_prepare(request).ok:
            return await _forward_websocket(http, request, url, headers)
        if body is None and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        async with http.request(
            request.method,
            url,
            headers=headers,
            data=request.content if body is None and request.body_exists else body,
            skip_auto_headers=_AUTOMATIC_HEADERS,
            allow_redirects=False,
            auto_decompress=False,
        ) as agent_response:
            response.set_status(agent_response.status, agent_response.reason)
            response.headers.extend(copy_end_to_end_headers(agent_response.headers))
            await response.prepare(request)
            async for chunk in agent_response.content.iter_any():
                await response.write(chunk)
    except aiohttp.WSServerHandshakeError as error:
        return web.Response(status=error.status if error.status >= 400 else 502)
    except aiohttp.ClientError, OSError:
        if not response.prepared:
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The agent did not respond.") from None
        if request.transport:  # A truncated response must not look complete.
            request.transport.abort()
    return response


async def _forward_websocket(
    http: aiohttp.ClientSession, request: web.BaseRequest, url: URL, headers: CIMultiDict[str]
) -> web.WebSocketResponse:
    protocols = [name.strip() for name in ",".join(headers.getall("Sec-WebSocket-Protocol", ())).split(",") if name]
    headers = CIMultiDict(item for item in headers.items() if not item[0].lower().startswith("sec-websocket-"))
    async with http.ws_connect(
        url, headers=headers, protocols=protocols, max_msg_size=MAX_WEBSOCKET_MESSAGE_BYTES
    ) as agent:
        caller = web.WebSocketResponse(
            protocols=[agent.protocol] if agent.protocol else (),
            compress=False,
            max_msg_size=MAX_WEBSOCKET_MESSAGE_BYTES,
        )
        await caller.prepare(request)
        await asyncio.gather(_copy_messages(caller, agent), _copy_messages(agent, caller), return_exceptions=True)
    return caller


async def _copy_messages(source: _WebSocket, sink: _WebSocket) -> None:
    code, reason = aiohttp.WSCloseCode.GOING_AWAY.value, ""
    try:
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (sink.send_str(message.data) if message.type is WSMsgType.TEXT else sink.send_bytes(message.data))
        if message.type is WSMsgType.CLOSE:
            code, reason = message.data or aiohttp.WSCloseCode.OK.value, message.extra or ""
    finally:
        await sink.close(code=code, message=reason.encode())
