"""SFTP packet framing, and encoders for the packets that the sidecar generates."""

from enum import IntEnum

from asyncssh.packet import Byte, SSHPacket, String, UInt32

from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.ssh.endpoints import ChannelEndpoint

# OpenSSH's own limit.
MAX_PACKET_BYTES = 256 * 1024
"""Limit: An sftp packet. Beyond it, the session is closed with `malformed`."""


class PacketType(IntEnum):
    INIT = 1
    VERSION = 2
    OPEN = 3
    CLOSE = 4
    READ = 5
    WRITE = 6
    LSTAT = 7
    FSTAT = 8
    SETSTAT = 9
    FSETSTAT = 10
    OPENDIR = 11
    READDIR = 12
    REMOVE = 13
    MKDIR = 14
    RMDIR = 15
    REALPATH = 16
    STAT = 17
    RENAME = 18
    READLINK = 19
    STATUS = 101
    HANDLE = 102
    DATA = 103
    NAME = 104
    ATTRS = 105
    EXTENDED = 200


class SftpPacket:
    """One packet. `fields` is positioned after `id`. In INIT and VERSION, `id` is the protocol version."""

    __slots__ = ("fields", "id", "raw", "type")

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.fields = SSHPacket(raw)
        self.fields.get_uint32()
        self.type = self.fields.get_byte()
        self.id = self.fields.get_uint32()


class PacketReader:
    def __init__(self, endpoint: ChannelEndpoint) -> None:
        self._endpoint = endpoint
        self._buffer = bytearray()

    async def read_packet(self) -> SftpPacket | None:
        """Return the next packet, or None at EOF."""
        buffer = self._buffer
        while len(buffer) < 4 or len(buffer) < (size := self._parse_packet_size()):
            data, stream = await self._endpoint.read()
            if not data:
                return None
            if stream is None:
                buffer += data
        raw = bytes(buffer[:size])
        del buffer[:size]
        return SftpPacket(raw)

    def _parse_packet_size(self) -> int:
        size = int.from_bytes(self._buffer[:4])
        if not 5 <= size <= MAX_PACKET_BYTES:
            raise ActionRefusedError(
                Reason.MALFORMED, f"An sftp packet claims {size} bytes, and may have 5 to {MAX_PACKET_BYTES}."
            )
        return size + 4


def encode_packet(packet_type: int, request_id: int, *fields: bytes) -> bytes:
    return String(b"".join([Byte(packet_type), UInt32(request_id), *fields]))


def encode_status(request_id: int, code: int, message: str) -> bytes:
    return encode_packet(PacketType.STATUS, request_id, UInt32(code), String(message), String(""))


def read_file_mode(attributes: SSHPacket) -> int | None:
    """Read an ATTRS structure up to its permissions field, and return that field, or None if it is absent."""
    flags = attributes.get_uint32()
    attributes.get_bytes(8 * (flags & 3).bit_count())
    return attributes.get_uint32() if flags & 4 else None


def read_path(fields: SSHPacket) -> str:
    return fields.get_string().decode(errors="surrogateescape")


def encode_path(path: str) -> bytes:
    return String(path.encode(errors="surrogateescape"))
