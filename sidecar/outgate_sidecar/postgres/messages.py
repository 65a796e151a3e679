"""Encodes and decodes the messages of PostgreSQL's protocol 3.0. A message includes its type byte and its length."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from outgate.protocols.postgres.values import Value
from outgate.reasons import ActionRefusedError, Reason

PROTOCOL_VERSION = 3 << 16
CANCEL_REQUEST, SSL_REQUEST, GSS_REQUEST = 80877102, 80877103, 80877104
# The server identifies a statement or a portal by this many bytes of its name.
_MAX_NAME_BYTES = 63
_HEADER_BYTES = 5

# From the manual's appendix "PostgreSQL Error Codes". Any other refusal is insufficient_privilege.
_SQL_STATES = {
    Reason.MALFORMED: "42601",
    Reason.TOO_LARGE: "54000",
    Reason.TOO_MANY: "53400",
    Reason.INTERNAL: "XX000",
    Reason.UPSTREAM_FAILED: "08006",
    Reason.UPSTREAM_UNTRUSTED: "08001",
}


def encode_message(type_byte: bytes, body: bytes = b"") -> bytes:
    """`type_byte` is empty for a start-up packet."""
    return type_byte + (len(body) + 4).to_bytes(4) + body


SYNC, FLUSH, TERMINATE = map(encode_message, (b"S", b"H", b"X"))


def encode_startup(parameters: Mapping[str, str]) -> bytes:
    pairs = "".join(f"{name}\0{value}\0" for name, value in parameters.items())
    return encode_message(b"", PROTOCOL_VERSION.to_bytes(4) + pairs.encode() + b"\0")


def encode_parse(name: bytes, sql: str, type_oids: Sequence[int] = ()) -> bytes:
    types = struct.pack(f"!H{len(type_oids)}I", len(type_oids), *type_oids) if type_oids else b"\0\0"
    return encode_message(b"P", b"%b\0%b\0%b" % (name, sql.encode(), types))


def encode_bind(name: bytes, values: Sequence[bytes] = ()) -> bytes:
    """Bind the statement `name` to the portal of the same name, in text format."""
    fields = b"".join(len(value).to_bytes(4) + value for value in values)
    return encode_message(b"B", b"%b\0%b\0\0\0%b%b\0\0" % (name, name, len(values).to_bytes(2), fields))


def encode_execute(portal: bytes, max_rows: int = 0) -> bytes:
    return encode_message(b"E", portal + b"\0" + max_rows.to_bytes(4))


def encode_error(severity: str, sql_state: str, text: str) -> bytes:
    text = text.replace("\0", "")
    fields = f"S{severity}\0V{severity}\0C{sql_state}\0M{text}\0\0"
    return encode_message(b"E", fields.encode(errors="backslashreplace"))


def encode_refusal(refusal: ActionRefusedError, severity: str = "ERROR") -> bytes:
    text = f"Outgate refused this ({refusal.reason}): {refusal.detail}"
    return encode_error(severity, _SQL_STATES.get(refusal.reason, "42501"), text)


def decode_error_fields(message: bytes) -> dict[bytes, bytes]:
    return {field[:1]: field[1:] for field in message[_HEADER_BYTES:].split(b"\0") if field}


def remove_error_details(message: bytes) -> bytes:
    """Remove the fields in which the server quotes a row, as it does for a violated constraint."""
    fields = (code + text + b"\0" for code, text in decode_error_fields(message).items() if code not in b"DW")
    return encode_message(message[:1], b"".join(fields) + b"\0")


class MessageReader:
    """Reads the fields of one message. Each method raises `ActionRefusedError` if the message is too short."""

    __slots__ = ("_message", "offset")

    def __init__(self, message: bytes) -> None:
        self._message = message
        self.offset = _HEADER_BYTES

    def read_bytes(self, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if size < 0 or self.offset > len(self._message):
            raise ActionRefusedError(Reason.MALFORMED, f"A message of type {self._message[:1]!r} is truncated.")
        return self._message[start : self.offset]

    def read_integer(self, size: int) -> int:
        return int.from_bytes(self.read_bytes(size))

    def read_integers(self, size: int) -> list[int]:
        return [self.read_integer(size) for _ in range(self.read_integer(2))]

    def read_string(self) -> bytes:
        string = self.read_bytes(self._message.find(b"\0", self.offset) - self.offset)
        self.offset += 1
        return string

    def read_name(self) -> bytes:
        """Only ASCII names are accepted, because the server truncates a name after it has converted its encoding."""
        if not (name := self.read_string()).isascii():
            raise ActionRefusedError(Reason.MALFORMED, "The name of a prepared statement or portal must be ASCII.")
        return name[:_MAX_NAME_BYTES]

    def read_sql(self) -> str:
        try:
            return self.read_string().decode()
        except UnicodeDecodeError:
            raise ActionRefusedError(Reason.MALFORMED, "The SQL text is not valid UTF-8.") from None

    def read_fields(self) -> Iterator[bytes | None]:
        """Yield the values of a Bind or a DataRow, with None for NULL."""
        for _ in range(self.read_integer(2)):
            size = self.read_integer(4)
            yield None if size == 0xFFFFFFFF else self.read_bytes(size)

    def read_parameters(self, type_oids: Sequence[int]) -> tuple[Value, ...]:
        """Read the format codes and the values of a Bind. A single format code applies to all values."""
        formats, fields = self.read_integers(2), list(self.read_fields())
        if len(formats) > 1 and len(formats) != len(fields):
            raise ActionRefusedError(Reason.MALFORMED, f"Bind has {len(formats)} formats for {len(fields)} parameters.")
        return tuple(
            Value(
                data, bool(formats and formats[index % len(formats)]), type_oids[index] if index < len(type_oids) else 0
            )
            for index, data in enumerate(fields)
        )


class ResultField(NamedTuple):
    name: str
    type_oid: int
    is_binary: bool


def decode_row_description(message: bytes) -> list[ResultField]:
    reader, fields = MessageReader(message), []
    for _ in range(reader.read_integer(2)):
        name = reader.read_string().decode(errors="replace")
        fields.append(ResultField(name, *struct.unpack("!6xI7x?", reader.read_bytes(18))))
    return fields


def restore_framing(messages: Sequence[bytes], masked: bytes) -> bytes:
    """Return `masked`, the masked concatenation of `messages`, with the original type bytes and lengths.

    A token at the end of a field can appear to continue into the next message's type byte, which is then masked too.
    """
    output, start = bytearray(masked), 0
    for message in messages:
        ranges = [(0, _HEADER_BYTES)]
        if message[:1] == b"D":
            reader = MessageReader(message)
            ranges.append((_HEADER_BYTES, _HEADER_BYTES + 2))
            for field in reader.read_fields():
                ranges.append((reader.offset - len(field or b"") - 4, reader.offset - len(field or b"")))
        for low, high in ranges:
            output[start + low : start + high] = message[low:high]
        start += len(message)
    return bytes(output)
