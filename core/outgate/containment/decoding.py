"""Decoding of text for scanning: JSON and URL escapes, base64 and hex."""

import binascii
import re
import string
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from urllib.parse import quote, unquote_to_bytes

_HEX = re.compile(rb"[0-9A-Fa-f]{16,}+")
_TEXT = re.compile(rb"[\t\n\r -~]{8,}+")
_JSON_ESCAPE = re.compile(rb"\\(?:u00([0-7][0-9A-Fa-f])|([/\"\\])|[nrt])")


def find_character_runs(text: bytes, punctuation: str, min_length: int) -> list[bytes]:
    """Return the runs of ASCII letters, digits and `punctuation`. This is several times faster than a regex."""
    return [run for run in text.translate(_build_translation_table(punctuation)).split() if len(run) >= min_length]


@cache
def _build_translation_table(punctuation: str) -> bytes:
    allowed_bytes = (string.ascii_letters + string.digits + punctuation).encode()
    return bytes(byte if byte in allowed_bytes else ord(" ") for byte in range(256))


def expand_escapes(data: bytes) -> bytes:
    """Return `data` and its JSON-unescaped and URL-decoded variants, joined by newlines."""
    unescaped = _JSON_ESCAPE.sub(lambda m: bytes([int(m[1], 16)]) if m[1] else m[2] or b"\n", data)
    variants = [data, unescaped]
    if b"%" in unescaped:
        variants += [unquote_to_bytes(unescaped), unquote_to_bytes(unescaped.replace(b"+", b" "))]
    return b"\n".join(dict.fromkeys(variants))


def decode_embedded_text(text: bytes) -> bytes:
    """Decode the base64 and hex runs in `text`, and return the printable results joined by newlines."""
    return b"\n".join(
        run for decoded in _decode_runs(text) for run in _TEXT.findall(decoded) if 2 * len(run) >= min(len(decoded), 64)
    )


def generate_encodings(value: bytes) -> Iterator[bytes]:
    """Yield `value` in URL encoding, in hex, and in base64 at each of the three alignments."""
    yield from (quote(value, safe="").encode(), value.hex().encode(), value.hex().upper().encode())
    for skipped in range(3):
        yield b64encode(value[skipped : len(value) - (len(value) - skipped) % 3])


def _decode_runs(text: bytes) -> Iterator[bytes]:
    long_runs = dict.fromkeys(find_character_runs(text, "+/_-", 11))
    for run in long_runs:
        if not run.isalpha() or not (run.islower() or run.istitle()):
            for shifted in (run, run[1:], run[2:], run[3:]):
                with suppress(binascii.Error):
                    yield b64decode(shifted[: len(shifted) - (len(shifted) % 4 == 1)] + b"==", b"-_")
    for run in dict.fromkeys(_HEX.findall(b" ".join(long_runs))):
        for shifted in (run, run[1:]):
            yield bytes.fromhex(shifted[: len(shifted) & ~1].decode())
