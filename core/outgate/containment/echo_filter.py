"""Detection of response values that echo the request. Otherwise an agent could vouch for a value by sending it."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from unicodedata import normalize
from urllib.parse import unquote_to_bytes

from outgate.containment.decoding import decode_embedded_text, expand_escapes
from outgate.containment.vouched_values import MAX_VOUCHED_VALUES
from outgate.policy.decision import Decision
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.jsonrpc import encode_calls

MAX_REQUEST_BYTES = 256 * 1024
"""Limit: Request body of a response that vouches. Beyond it, the response vouches for nothing."""
MAX_SEARCHED_BYTES = 2**27
"""Limit: Values that one response vouches for, times the size of its request. Beyond it, or beyond 20,000 values, the
rest are not vouched for.
"""
# A shorter value occurs inside unrelated words, so it is compared with entire words only.
_MIN_SUBSTRING_LENGTH = 6

_ESCAPES = re.compile(rb"(?:\\u[0-9a-fA-F]{4})++")


class EchoFilter:
    def __init__(self, request_text: bytes, headers: bytes) -> None:
        request_text = expand_escapes(request_text)
        text = _normalize_text(
            b"\n".join([request_text, decode_embedded_text(request_text), decode_unicode_escapes(request_text)])
        )
        # Headers contain many short numbers, such as versions, so they are searched only for longer values.
        self._words = frozenset(re.findall(r"[^\W_]+", text))
        self._text = "\n".join(
            [text, _normalize_text(headers), _normalize_text(unquote_to_bytes(headers.replace(b"+", b" ")))]
        )
        self._remaining_values = min(MAX_VOUCHED_VALUES, MAX_SEARCHED_BYTES // len(self._text))

    @classmethod
    def from_action(cls, action: HttpAction, decision: Decision, earlier_calls: bytes) -> EchoFilter | None:
        """Return None if the request is incomplete, too large, compressed or binary. MCP ids are excluded."""
        if not action.complete or len(action.body) > MAX_REQUEST_BYTES:
            return None
        if b"content-encoding" in action.headers or b"\0" in action.body:
            return None
        body = encode_calls(decision.parts) or action.body
        return cls(
            b"\n".join([action.target.encode("latin-1"), body, earlier_calls]), b"\n".join(action.headers.values())
        )

    def drop_echoes(self, values: Iterable[str]) -> Iterator[str]:
        for value in islice(values, self._remaining_values):
            self._remaining_values -= 1
            normalized = normalize("NFKC", value).casefold()
            if normalized not in (
                self._text if len(normalized) >= _MIN_SUBSTRING_LENGTH or not normalized.isalnum() else self._words
            ):
                yield value


def _normalize_text(data: bytes) -> str:
    """Apply NFKC and case folding, as a server might before it stores a value."""
    return normalize("NFKC", data.decode(errors="replace")).casefold()


def decode_unicode_escapes(data: bytes) -> bytes:
    return _ESCAPES.sub(_decode_escape_run, data)


def _decode_escape_run(run: re.Match[bytes]) -> bytes:
    return bytes.fromhex(run[0].replace(b"\\u", b"").decode()).decode("utf-16-be", "replace").encode()
