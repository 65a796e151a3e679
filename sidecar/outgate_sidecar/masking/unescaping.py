"""Removes the escape sequences and line breaks that servers put into text, and maps offsets back to the original.

Servers escape different characters, mix notations and nest them, as in JSON inside JSON. Listing every encoding of a
secret is therefore impossible. The text is decoded instead, one layer at a time, and each layer is searched.
"""

import html
import re
from bisect import bisect_right
from collections.abc import Iterator

MAX_ESCAPE_LAYERS = 4
"""Limit: Nested escaping of a secret, with line wrapping as one layer. Beyond it, the secret is not recognized."""

_ESCAPE = re.compile(
    rb"\r[\r\n \t]*+|\n[\r\n \t]*+|%[0-9A-Fa-f]{2}|\\x[0-9A-Fa-f]{2}|\\[\\/\"'bfnrt]"
    rb"|\\u[Dd][89ABab][0-9A-Fa-f]{2}\\u[Dd][C-Fc-f][0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}"
    rb"|&(?:#[0-9]{1,8}|#[Xx][0-9A-Fa-f]{1,8}|[A-Za-z]{2,16});"
)
# `key=41...` is far more often plain text, so quoted-printable is decoded as a separate alternative.
_QUOTED_PRINTABLE = re.compile(rb"=(?:[0-9A-F]{2}|\r?\n|(?:\\r)?\\n)")
_INCOMPLETE_ESCAPE = re.compile(
    rb"(?:%[0-9A-Fa-f]?|(?:\\u[Dd][89ABab][0-9A-Fa-f]{2})?\\(?:x[0-9A-Fa-f]?|u[0-9A-Fa-f]{0,3})?"
    rb"|\\u[Dd][89ABab][0-9A-Fa-f]{2}|&#?\w{0,16}|=(?:[0-9A-F\r]|\\r?|\\r\\)?)\Z"
)
_MAX_ESCAPE_LENGTH = 18


def _decode_escape(escape: bytes) -> bytes:
    match escape[:1], escape[1:2]:
        case (b"\r" | b"\n", _) | (b"=", b"\r" | b"\n" | b"\\"):
            return b""
        case (b"%" | b"=", _) | (b"\\", b"x"):
            return bytes([int(escape[-2:], 16)])
        case b"&", _:
            return html.unescape(escape.decode()).encode()
        case _, b"u":
            return bytes.fromhex(escape.replace(b"\\u", b"").decode()).decode("utf-16-be", "replace").encode()
        case _, character:
            return character.translate(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"))


class DecodedLayer:
    """`text` is the parent layer with each match of `pattern` decoded."""

    def __init__(self, text: bytes, parent: DecodedLayer | None = None, pattern: re.Pattern[bytes] = _ESCAPE) -> None:
        self.text = text
        self._parent = parent
        self._pattern = pattern
        self._escapes: list[tuple[int, int, int, int]] | None = None

    def decode(self, pattern: re.Pattern[bytes]) -> DecodedLayer:
        return DecodedLayer(pattern.sub(lambda match: _decode_escape(match[0]), self.text), self, pattern)

    def map_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the span of the original text that `text[start:end]` was decoded from."""
        if self._parent is None:
            return start, end
        return self._parent.map_span(self._map_byte(start)[0], self._map_byte(end - 1)[1])

    def _map_byte(self, index: int) -> tuple[int, int]:
        if self._escapes is None:
            assert self._parent is not None
            # Each entry has the span in this layer, then the span in the parent.
            self._escapes = [(0, 0, 0, 0)]
            for match in self._pattern.finditer(self._parent.text):
                _, previous_end, _, previous_parent_end = self._escapes[-1]
                start = previous_end + match.start() - previous_parent_end
                self._escapes.append((start, start + len(_decode_escape(match[0])), *match.span()))
        position = bisect_right(self._escapes, index, key=lambda escape: escape[0])
        _, end, parent_start, parent_end = self._escapes[position - 1]
        if index < end:
            return parent_start, parent_end
        return parent_end + index - end, parent_end + index - end + 1

    def find_incomplete_escape(self) -> int:
        """Return the index of an escape sequence that the end of `text` truncates, or else the length of `text`."""
        match = _INCOMPLETE_ESCAPE.search(self.text, max(0, len(self.text) - _MAX_ESCAPE_LENGTH))
        return match.start() if match else len(self.text)


def decode_layers(text: bytes) -> Iterator[DecodedLayer]:
    """Yield `text` itself, then each distinct decoding of it."""
    original = DecodedLayer(text)
    for layer in (original, original.decode(_QUOTED_PRINTABLE)) if _QUOTED_PRINTABLE.search(text) else (original,):
        yield layer
        for _ in range(MAX_ESCAPE_LAYERS):
            if not _ESCAPE.search(layer.text):
                break
            layer = layer.decode(_ESCAPE)
            yield layer
