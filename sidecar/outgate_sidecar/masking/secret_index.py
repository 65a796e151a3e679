"""Finds known secrets in bytes: raw, in base64 or in hex, under any escaping and line wrapping.

Decoding a whole response would be slow, so it is first searched for anchors: two short alphanumeric substrings of
each encoding. The two are close together, so line wrapping splits at most one. Servers seldom escape a letter or a
digit, so such an escape counts as an anchor too. Only the text around an anchor is decoded, and only a complete
secret matches.
"""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from stringzilla import contains, find

from outgate.token_formats import Span
from outgate_sidecar.masking.unescaping import decode_layers

_MIN_NEEDLE_LENGTH = 4
_ANCHOR_LENGTH = 5
# What the agent may learn of a secret by watching which echoes are withheld.
PREFIX_LENGTH = 3
_PEM_PREFIX = b"-----BEGIN"
URL_SAFE_TABLE = bytes.maketrans(b"+/", b"-_")
_ENCODED_CHARACTERS = rb"\w+/=.~%&#;\\-"
_BASE64_LINE_END = re.compile(rb"(?:\A|\n)[ \t]*+[\w+/-]{16,}+(?:&#\w{2};)?[\r\n][\n \t]*+\Z")

_ALNUM_HEX = rb"(?:3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa])"
_ESCAPED_ALNUM = {
    **{
        b"%b%d" % (prefix, digit): re.compile(re.escape(prefix) + _ALNUM_HEX)
        for prefix in (b"%", b"\\u00", b"\\x")
        for digit in range(3, 8)
    },
    b"&#": re.compile(rb"&#(?:[Xx]0{0,6}%b|0{0,6}(?:4[89]|5[0-7]|6[5-9]|[78][0-9]|9[07-9]|1[0-2][0-9]));" % _ALNUM_HEX),
}


def encode_base64_alignments(value: bytes) -> Iterator[bytes]:
    """Yield the base64 characters that depend on `value` alone, at each of its three alignments."""
    for offset in range(3):
        yield base64.b64encode(bytes(offset) + value)[(offset * 4 + 2) // 3 : (offset + len(value)) * 4 // 3]


def _list_encodings(value: bytes) -> Iterator[tuple[bytes, int, bool]]:
    """Yield each encoding, its characters per byte (rounded down), and whether it may span lines."""
    for text in {value, value.replace(b" ", b"+"), value.decode(errors="replace").encode()}:
        yield text, 1, b"\n" in value
    with_lf = value.replace(b"\r\n", b"\n")
    for text in {value, with_lf, with_lf.replace(b"\n", b"\r\n")}:
        for encoded in encode_base64_alignments(text):
            yield encoded, 1, True
            yield encoded.translate(URL_SAFE_TABLE), 1, True
    yield value.hex().encode(), 2, True
    yield value.hex().upper().encode(), 2, True


def select_anchors(needle: bytes, max_length: int) -> tuple[bytes, ...]:
    """Prefer the second half of `needle`, because a secret often starts with a public prefix."""
    for length in range(max_length, 0, -1):
        pair = re.compile(rb"([A-Za-z0-9]{%d}).{0,6}?([A-Za-z0-9]{%d})" % (length, length))
        if match := pair.search(needle, len(needle) // 2) or pair.search(needle):
            return match.groups()
    return (b"",)


def _compile_prefixes(prefixes: Iterable[bytes], *, truncated: bool) -> re.Pattern[bytes]:
    patterns = {re.escape(prefix) for prefix in prefixes}
    if truncated:
        patterns |= {re.escape(prefix[:size]) + rb"\Z" for prefix in prefixes for size in range(1, len(prefix))}
    return re.compile(b"|".join(sorted(patterns)) or b"(?!)")


class SecretIndex:
    """An immutable index. No encoding that it recognizes is longer than `max_span_bytes`."""

    def __init__(self, names_by_value: Mapping[bytes, str]) -> None:
        # For each anchor: the needles that contain it, with their names.
        self._needles: dict[bytes, dict[bytes, str]] = {}
        prefixes: set[bytes] = set()
        multiline_prefixes: set[bytes] = set()
        for value, name in names_by_value.items():
            for encoding, width, multiline in _list_encodings(value):
                for layer in decode_layers(encoding):
                    needle = layer.text
                    if len(needle) < _MIN_NEEDLE_LENGTH:
                        continue
                    for anchor in select_anchors(needle, _ANCHOR_LENGTH + 3 * (width - 1)):
                        self._needles.setdefault(anchor, {})[needle] = name
                    prefix = _PEM_PREFIX if needle.startswith(_PEM_PREFIX) else needle[: PREFIX_LENGTH * width]
                    prefixes.add(prefix)
                    if multiline:
                        multiline_prefixes.add(prefix)
        self._all_needles = {needle: name for needles in self._needles.values() for needle, name in needles.items()}
        self.triggers = frozenset((*self._needles, *_ESCAPED_ALNUM) if names_by_value else ())
        length = max(map(len, names_by_value), default=0)
        # Every character of a short secret may be escaped. A long one may be percent-encoded or wrapped hex.
        self.max_span_bytes = min(12 * length, 3 * length + 1024)
        self._prefix = _compile_prefixes(prefixes, truncated=True)
        self._multiline_prefix = _compile_prefixes(multiline_prefixes, truncated=False)
        self._base64_line_prefix = _compile_prefixes(multiline_prefixes, truncated=True)
        characters = re.escape(bytes(set(b"".join(self._all_needles)))) + _ENCODED_CHARACTERS
        self._reversed_run = re.compile(rb"(?:[ \t]*+(?:[\r\n]|n\\)|[%b]++|[ \t]++(?=n\\))*+" % characters)

    def find_secrets(self, data: bytes, triggers: Iterable[bytes]) -> list[Span]:
        """Return the span of each secret in `data`, given the `triggers` that occur in it. Spans may overlap."""
        spans: set[Span] = set()
        for trigger in triggers:
            needles = self._needles.get(trigger, self._all_needles)
            for start, end in self._find_windows(data, trigger):
                for layer in decode_layers(data[start:end]):
                    for needle in filter(partial(contains, layer.text), needles):
                        index = -1
                        while (index := layer.text.find(needle, index + 1)) >= 0:
                            span_start, span_end = layer.map_span(index, index + len(needle))
                            spans.add(Span(start + span_start, start + span_end, needles[needle]))
        return list(spans)

    def _find_windows(self, data: bytes, trigger: bytes) -> Iterator[tuple[int, int]]:
        """Yield a window around each anchor. A window covers nearby anchors too, which bounds the overlap."""
        margin, pattern = self.max_span_bytes, _ESCAPED_ALNUM.get(trigger)
        index = 0
        while index < len(data) and (index := find(data, trigger, index) if trigger else index) >= 0:
            if pattern is None or pattern.match(data, index):
                yield max(0, index - margin), index + 3 * margin
                index += 2 * margin
            else:
                index += 1

    def find_pending(self, data: bytes) -> tuple[int, int]:
        """Return how many bytes at the end of `data` to search again with the next chunk, and how many to withhold.

        Only a secret's prefix is compared. Comparing more would let an agent with an echo guess it byte by byte.
        A reader may be waiting for a complete line, so a line end is withheld only after a prefix that can
        continue on the next line.
        """
        if not self.max_span_bytes:
            return 0, 0
        tail = data[-self.max_span_bytes :]
        match = self._reversed_run.match(tail[::-1])
        assert match is not None
        run = tail[len(tail) - match.end() :]
        prefix, line = self._prefix, run.rstrip(b" \t")
        if line.endswith((b"\n", b"\r")) and not line.rstrip().endswith(b"="):
            prefix = self._base64_line_prefix if _BASE64_LINE_END.search(tail) else self._multiline_prefix
        start = len(run)
        for layer in decode_layers(run):
            text, end = layer.text, layer.find_incomplete_escape()
            matches = prefix.search(text, 0, end), prefix.search(text, max(0, end - len(_PEM_PREFIX)))
            indexes = [match.start() for match in matches if match]
            # An incomplete escape may be a secret's first character. `=` is more likely base64 padding.
            if prefix is self._prefix and text[end:] not in (b"", b"="):
                indexes.append(end)
            if indexes:
                start = min(start, layer.map_span(min(indexes), min(indexes) + 1)[0])
        return len(run), len(run) - start
