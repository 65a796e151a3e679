"""Masks a secret that an sftp READ covers only in part.

A client chooses its offsets, their order and its handles, so no state is kept between reads. Each READ is widened by
the longest secret on both sides, masked, and trimmed. A server may return less than it was asked for, so the rest is
requested under the same id until the widened range is complete or the file ends.
"""

import asyncssh
from asyncssh.packet import String, UInt32, UInt64

from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.ssh.sftp.packets import MAX_PACKET_BYTES, PacketType, SftpPacket, encode_packet, encode_status

# The longest read that OpenSSH serves, and the length that every server must accept.
_MAX_READ_BYTES = MAX_PACKET_BYTES - 1024
_PORTABLE_READ_BYTES = 32768
_MAX_OFFSET = 2**64 - 1


class WidenedRead:
    def __init__(self, request: SftpPacket, context: ActionContext) -> None:
        self.context = context
        self._id = request.id
        self._handle = request.fields.get_string()
        offset, length = request.fields.get_uint64(), min(request.fields.get_uint32(), _MAX_READ_BYTES)
        margin = context.masks.max_span_bytes
        self._start = max(0, offset - margin)
        self._size = min(offset + length + margin, _MAX_OFFSET) - self._start
        self._requested_slice = slice(offset - self._start, offset - self._start + length)
        self._max_request_length = max(length, _PORTABLE_READ_BYTES)
        self._buffer = bytearray()

    def build_request(self) -> bytes:
        """Return the READ for the part of the widened range that is still missing."""
        offset = self._start + len(self._buffer)
        length = min(self._size - len(self._buffer), self._max_request_length)
        return encode_packet(PacketType.READ, self._id, String(self._handle), UInt64(offset), UInt32(length))

    def receive_reply(self, reply: SftpPacket) -> SftpPacket | None:
        """Return the reply for the client, or None if `build_request` must be sent first."""
        if reply.type == PacketType.DATA:
            chunk = reply.fields.get_string()
            self._buffer += chunk
            if chunk and len(self._buffer) < self._size:
                return None
        elif reply.type != PacketType.STATUS or reply.fields.get_uint32() != asyncssh.FX_EOF:
            return reply
        if len(self._buffer) <= self._requested_slice.start:
            return SftpPacket(encode_status(self._id, asyncssh.FX_EOF, "End of file"))
        masked = self.context.masks.mask(bytes(self._buffer))
        return SftpPacket(encode_packet(PacketType.DATA, self._id, String(masked[self._requested_slice])))
