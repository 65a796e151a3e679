"""The upstream side of an sftp session: in-flight requests and symbolic link resolution."""

import asyncio
import posixpath
import stat
from collections.abc import Awaitable, Callable
from itertools import accumulate

import asyncssh

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.event_loop import AsyncCondition
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.ssh.endpoints import UpstreamEndpoint
from outgate_sidecar.ssh.sftp.packets import (
    PacketReader,
    PacketType,
    SftpPacket,
    encode_packet,
    encode_path,
    read_file_mode,
    read_path,
)
from outgate_sidecar.ssh.sftp.widened_read import WidenedRead

MAX_IN_FLIGHT_REQUESTS = 1024
"""Limit: Unanswered requests in one sftp session. Beyond it, further requests wait."""
MAX_PATH_LENGTH = 4096
"""Limit: Characters in an sftp path. Beyond it, the request is refused with `too-large`."""
MAX_PATH_DEPTH = 64
"""Limit: Segments in an sftp path. Beyond it, the request is refused with `too-large`."""
MAX_SYMLINKS = 16
"""Limit: Symbolic links in an sftp path. Beyond it, the request is refused with `uninspectable`."""


def normalize_path(base: str, path: str) -> str:
    """Join `path` to `base` and resolve `..` lexically. The server receives the result, so it never interprets `..`."""
    normalized = "/" + posixpath.normpath(posixpath.join(base, path)).lstrip("/")
    if len(normalized) > MAX_PATH_LENGTH or normalized.count("/") > MAX_PATH_DEPTH:
        raise ActionRefusedError(
            Reason.TOO_LARGE, f"An sftp path may have {MAX_PATH_LENGTH} characters and {MAX_PATH_DEPTH} segments."
        )
    if "\0" in normalized or "\\.." in normalized or "..\\" in normalized:
        raise ActionRefusedError(Reason.AMBIGUOUS, "Servers could read this sftp path in more than one way.")
    return normalized


class SftpUpstream:
    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        self.endpoint = endpoint
        self.reader = PacketReader(endpoint)
        self._in_flight: dict[int, asyncio.Future[SftpPacket] | ActionContext | WidenedRead] = {}
        self._reply_received = AsyncCondition()

    async def read_replies(self, forward_reply: Callable[[SftpPacket, ActionContext], Awaitable[None]]) -> None:
        while reply := await self.reader.read_packet():
            requester = self._in_flight.pop(reply.id, None)
            if isinstance(requester, WidenedRead):
                if (result := requester.receive_reply(reply)) is None:
                    self._in_flight[reply.id] = requester
                    self.endpoint.write(requester.build_request())
                    continue
                reply, requester = result, requester.context
            self._reply_received.notify_all()
            if isinstance(requester, ActionContext):
                await forward_reply(reply, requester)
            elif requester is not None and not requester.done():
                requester.set_result(reply)

    async def send(self, request: SftpPacket, context: ActionContext) -> None:
        """Send a request without waiting for its reply. Only a READ is changed."""
        await context.reserve_bytes(len(request.raw))
        await self._reply_received.wait_until(
            lambda: request.id not in self._in_flight and len(self._in_flight) < MAX_IN_FLIGHT_REQUESTS
        )
        data = context.send(request.raw)
        read = WidenedRead(SftpPacket(data), context) if request.type == PacketType.READ else None
        self._in_flight[request.id] = read or context
        await self.endpoint.send(read.build_request() if read else data)

    async def send_exclusive(self, *requests: bytes) -> list[SftpPacket]:
        """Send `requests` when no others are in flight, so that ids cannot collide, and return their replies."""
        await self._reply_received.wait_until(lambda: not self._in_flight)
        replies = []
        for request in requests:
            replies.append(asyncio.get_running_loop().create_future())
            self._in_flight[SftpPacket(request).id] = replies[-1]
        await self.endpoint.send(b"".join(requests))
        return [await reply for reply in replies]

    async def query_name(self, packet_type: PacketType, path: str) -> str:
        """Send a REALPATH or READLINK request for `path`, and return the name in the reply."""
        [reply] = await self.send_exclusive(encode_packet(packet_type, 0, encode_path(path)))
        if reply.type != PacketType.NAME or reply.fields.get_uint32() != 1:
            raise ActionRefusedError(Reason.UNINSPECTABLE, "The sftp server did not resolve a path.")
        return read_path(reply.fields)

    async def resolve_path(self, path: str, *, follow_symlinks: bool) -> tuple[str, int | None]:
        """Return `path` with its symbolic links resolved, and its file mode, or None if it does not exist.

        The last segment is resolved only if `follow_symlinks` is true.
        """
        for _ in range(MAX_SYMLINKS + 1):
            prefixes = list(accumulate(f"/{segment}" for segment in path.split("/")[1:]))
            replies = await self.send_exclusive(
                *(
                    encode_packet(PacketType.LSTAT, request_id, encode_path(prefix))
                    for request_id, prefix in enumerate(prefixes)
                )
            )
            for prefix, reply in zip(prefixes, replies, strict=True):
                mode = _parse_lstat_reply(reply)
                if mode is not None and stat.S_ISLNK(mode) and (follow_symlinks or prefix != path):
                    target = await self.query_name(PacketType.READLINK, prefix)
                    path = normalize_path(posixpath.dirname(prefix), target + path.removeprefix(prefix))
                    break
            else:
                return path, mode
        raise ActionRefusedError(
            Reason.UNINSPECTABLE, f"The sftp path leads through over {MAX_SYMLINKS} symbolic links."
        )


def _parse_lstat_reply(reply: SftpPacket) -> int | None:
    if reply.type == PacketType.STATUS and reply.fields.get_uint32() == asyncssh.FX_NO_SUCH_FILE:
        return None
    if reply.type != PacketType.ATTRS or (mode := read_file_mode(reply.fields)) is None:
        raise ActionRefusedError(Reason.UPSTREAM_FAILED, "The sftp server did not return the attributes of the path.")
    return mode
