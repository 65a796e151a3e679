"""Converts parameters and result fields to text, for cards, guards and vouching."""

import struct
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

_EPOCH = datetime(2000, 1, 1)  # noqa: DTZ001


def _decode_numeric(data: bytes) -> Decimal:
    digit_count, weight, sign, scale = struct.unpack_from("!hhHH", data)
    groups = struct.unpack(f"!{digit_count}H", data[8:])
    if sign not in (0, 0x4000) or max(abs(weight), scale, digit_count) > 100 or max(groups, default=0) > 9999:
        raise ValueError("not a finite number of ordinary size")
    digits = "".join(f"{group:04}" for group in groups) or "0"
    number = Decimal(f"{'-' if sign else ''}{digits}E{4 * (weight + 1 - digit_count)}")
    # The server truncates digits beyond `scale`.
    return number.quantize(Decimal(1).scaleb(-scale), rounding="ROUND_DOWN")


def _create_unpacker(layout: str) -> Callable[[bytes], object]:
    return lambda data: struct.unpack(layout, data)[0]


# By type OID, from pg_type.dat.
_BINARY_DECODERS: dict[int, Callable[[bytes], object]] = {
    16: lambda data: "true" if struct.unpack("?", data)[0] else "false",
    20: _create_unpacker("!q"),
    21: _create_unpacker("!h"),
    23: _create_unpacker("!i"),
    700: _create_unpacker("!f"),
    701: _create_unpacker("!d"),
    **dict.fromkeys((19, 25, 114, 1042, 1043), bytes.decode),
    1082: lambda data: (_EPOCH + timedelta(days=struct.unpack("!i", data)[0])).date(),
    1114: lambda data: _EPOCH + timedelta(microseconds=struct.unpack("!q", data)[0]),
    1184: lambda data: f"{_EPOCH + timedelta(microseconds=struct.unpack('!q', data)[0])}+00",
    1700: _decode_numeric,
    2950: lambda data: UUID(bytes=data),
    3802: lambda data: data[1:].decode(),
}


class Value(NamedTuple):
    """A value as it is transmitted. `data` is None for NULL, and `type_oid` is 0 if the type is not known."""

    data: bytes | None
    is_binary: bool = False
    type_oid: int = 0

    def decode_text(self) -> str | None:
        """Return None for NULL, and for a binary value of a type that has no decoder."""
        decode = _BINARY_DECODERS.get(self.type_oid) if self.is_binary else bytes.decode
        with suppress(ValueError, ArithmeticError, struct.error):
            return None if self.data is None or decode is None else str(decode(self.data))
        return None

    def format_text(self) -> str:
        if self.data is None:
            return "NULL"
        text = self.decode_text()
        return f"(binary, type {self.type_oid}) {self.data!r}" if text is None else "'" + text.replace("'", "''") + "'"
