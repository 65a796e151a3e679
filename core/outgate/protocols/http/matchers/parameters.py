"""Finds the top-level parameters of a body that web frameworks merge with those of the query.

Rails, Laravel, PHP and servlets give a handler one map of parameters, from the query and from a URL-encoded,
multipart or JSON body. So a body can carry `_method`, or a parameter that a rule looks for in the query.

Such a body may be an upload of any size, and most rules say nothing about it, so it can be neither buffered nor
refused for being malformed. A library's parser accepts one interpretation of a valid body. These scanners take chunks,
keep bounded state, and report whatever a lenient server could read. A value is None if it is not short plain text.

Reference: HTTP / The query and the body

Rails, Laravel, PHP and servlets merge the query with the body's top-level parameters. So a request is refused with
`ambiguous` if merging them would change its decision:

- A POST has `_method` in its body, and that method gets another decision than POST. This holds for every rule.
- The body has a key that a `when` reads in `query`, and the result changes or the value is a list, object or file.
- The query has a key that a `when` or `schema` reads in the body.
- Any other query parameter changes the result of a `schema`, as under `additionalProperties: false`, or of a `when` on
  the whole body. To permit one, name it in the rule's `when`: `query["api-version"] == "7.4"`.

A `when` that names one key in both `query` and `body` evaluates it in each. The first two cases cover URL-encoded,
multipart and JSON bodies of any size: a large upload streams, and is aborted before the chunk with such a parameter.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Protocol
from urllib.parse import unquote_plus

from outgate.content_codings import SUPPORTED_CODINGS, ContentDecoder
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason

MAX_PARAMETER_VALUE_BYTES = 1024
"""Limit: A form or JSON value for `_method`, or for a `query` key of a `when`.
Beyond it, the request is refused with `ambiguous`."""
MAX_PART_HEADER_BYTES = 16 * 1024
"""Limit: Headers of one part of a multipart body. Beyond it, the request is refused with `uninspectable`."""
MAX_WATCHED_PARAMETERS = 1000
"""Limit: Body parameters that rules evaluate as query parameters.
Beyond it, the request is refused with `uninspectable`."""
MAX_INFLATED_BYTES = 2**20
"""Limit: Decompressed bytes of a body that are searched for parameters. Beyond it, the rest is not searched."""

Parameter = tuple[str, str | None]
# Takes a parameter's name, and whether the body is JSON.
ParameterFilter = Callable[[str, bool], bool]

_CARRY_BYTES = 2 * MAX_PARAMETER_VALUE_BYTES
# A name with a control character is no parameter, unless a server truncates the name before it. This rules out
# nearly every field of a binary upload that was sent without a Content-Type.
_FORM_FIELD = re.compile(
    rb"&((?:[^&=%.\[\]\0-\x08\x0e-\x1f]++|%(?!00|2[eE]|5[bdBD]))*+(?:[%.\[\]\0][^&=]*+)?)(?:=([^&]*+))?(?=&)"
)
_JSON_KEY = re.compile(rb'"([^"]{1,256}+)"\s*+:')
_JSON_VALUE = re.compile(rb'\s*+("[^"]*+"|[\w.+-]++(?=[\s,}])|[\[{])')
_PART_NAME = re.compile(
    rb"""(?=(?:(?<!file)name(\*\d*+)?\*?\s{0,64}+=|content-id:)\s*+("[^"]{0,256}+|[^;\s]{0,256}+))""", re.IGNORECASE
)


class _FormatScanner(Protocol):
    def scan(self, chunk: bytes, may_end: bool) -> Iterator[Parameter]: ...


def _decode_value(value: bytes) -> str | None:
    return value.decode(errors="replace") if len(value) <= MAX_PARAMETER_VALUE_BYTES else None


class _UrlEncodedScanner:
    def __init__(self, is_watched: ParameterFilter) -> None:
        self._is_watched = is_watched
        self._carry = b""

    def scan(self, chunk: bytes, may_end: bool) -> Iterator[Parameter]:
        text = b"&%b%b" % (self._carry, chunk.replace(b";", b"&"))
        # Servers strip padding before a name, so it must not push the name out of the carry.
        self._carry = re.sub(rb"\A(?:[\s+\[\]]|%20|%5[bdBD])*+", b"", text.rpartition(b"&")[2])[:_CARRY_BYTES]
        for raw_name, raw_value in dict.fromkeys(_FORM_FIELD.findall(text + b"&" if may_end else text)):
            name = unquote_plus(raw_name.decode(errors="replace"))
            if name and self._is_watched(name, False):
                value = _decode_value(raw_value) if len(raw_name) <= MAX_PARAMETER_VALUE_BYTES else None
                yield name, value and unquote_plus(value)


class _MultipartScanner:
    """Splits at every occurrence of the delimiter, at the start of a line or not."""

    def __init__(self, is_watched: ParameterFilter, boundary: bytes) -> None:
        self._is_watched = is_watched
        self._delimiter = b"--" + boundary
        self._carry = b""
        self._skipping_content = False

    def scan(self, chunk: bytes, may_end: bool) -> Iterator[Parameter]:
        *complete_parts, last_part = (self._carry + chunk).split(self._delimiter)
        for part in complete_parts:
            if not self._skipping_content:
                yield from self._scan_part(part)
            self._skipping_content = False
        if not self._skipping_content:
            self._skipping_content = len(last_part) > MAX_PART_HEADER_BYTES + _CARRY_BYTES
            if self._skipping_content:
                yield from self._scan_part(last_part)
            elif may_end and last_part.partition(b"\n\r\n" if b"\r" in last_part else b"\n\n")[2]:
                # PHP accepts a body without its closing delimiter.
                yield from self._scan_part(last_part.partition(b"\r\n--")[0].removesuffix(b"\r\n") + b"\r\n")
        self._carry = last_part[-len(self._delimiter) :] if self._skipping_content else last_part

    def _scan_part(self, part: bytes) -> Iterator[Parameter]:
        headers, _, content = part.partition(b"\r\n\r\n")
        if len(headers) > MAX_PART_HEADER_BYTES:
            detail = f"A part of the multipart body has over {MAX_PART_HEADER_BYTES} bytes of headers."
            raise ActionRefusedError(Reason.UNINSPECTABLE, detail)
        is_plain = content.endswith(b"\r\n") and not re.search(rb"(?i)\n\n|base64|quoted-printable", headers)
        # The second variant joins folded lines.
        for section, raw_name in {
            match for variant in (headers, b"".join(headers.split())) for match in _PART_NAME.findall(variant)
        }:
            if section[1:]:
                raise ActionRefusedError(Reason.AMBIGUOUS, "A multipart field's name is split into RFC 2231 sections.")
            name = raw_name.replace(b"\\", b"").strip(b"\"'").rpartition(b"'")[2].decode(errors="replace")
            if self._is_watched(name := unquote_plus(name), False):
                yield name, _decode_value(content[:-2]) if is_plain else None


class _JsonScanner:
    """Tracks only the depth and whether the position is inside a string, both with bulk operations on bytes."""

    def __init__(self, is_watched: ParameterFilter) -> None:
        self._is_watched = is_watched
        self._carry = b""
        self._depth = 0
        self._in_string = False

    def scan(self, chunk: bytes, may_end: bool) -> Iterator[Parameter]:
        # After these replacements every quote is a delimiter, and the text decodes as it did.
        text = (self._carry + chunk).replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022")
        # The last three quotes may be a key's two and the first of its unfinished value.
        carry_start = len(text)
        for _ in range(3):
            carry_start = max(text.rfind(b'"', 0, carry_start), 0)
        names = {key: _decode_json(b'"%b"' % key) or "" for key in set(_JSON_KEY.findall(text))}
        watched = {key for key, name in names.items() if self._is_watched(name, True)}
        position = 0
        for match in _JSON_KEY.finditer(text) if watched else ():
            if match[1] not in watched:
                continue
            self._advance(text[position : match.start()])
            position = match.start()
            if self._depth == 1 and not self._in_string:
                if value := _JSON_VALUE.match(text, match.end()):
                    yield names[match[1]], _decode_json(value[1])
                elif len(text) - match.end() > MAX_PARAMETER_VALUE_BYTES:
                    yield names[match[1]], None
        carry_start = max(carry_start, position)
        self._advance(text[position:carry_start])
        self._carry = text[carry_start:]
        if len(self._carry) > _CARRY_BYTES:
            collapsed = b" ".join(self._carry.split())
            self._advance(collapsed[:-_CARRY_BYTES])
            # Whitespace after a backslash is invalid, so dropping it at the end joins no valid escape.
            self._carry = collapsed[-_CARRY_BYTES:]

    def _advance(self, text: bytes) -> None:
        segments = text.split(b'"')
        structure = b"".join(segments[self._in_string :: 2])
        self._depth += sum(map(structure.count, b"{[")) - sum(map(structure.count, b"}]"))
        self._in_string ^= len(segments) % 2 == 0


def _decode_json(token: bytes) -> str | None:
    """Decode a JSON scalar to its text in a query. Return None for a container or an oversized value."""
    if token in (b"[", b"{") or (text := _decode_value(token)) is None:
        return None
    if not text.startswith('"') or "\\" not in text:
        return text.strip('"')
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return None


def has_parameters(action: HttpAction) -> bool:
    """Whether a framework would parse the body. Rack reads a POST without a Content-Type as a form."""
    if action.upgrade or (action.complete and not action.body):
        return False
    media_type = action.headers.get(b"content-type", b"").strip().lower()
    if not media_type:
        return action.method == "POST"
    is_grpc = media_type.startswith(b"application/grpc") and action.headers.get(b"te") == b"trailers"
    markers = (b"urlencoded", b"multipart/", b"/json", b"+json", b"/x-json")
    return not is_grpc and any(marker in media_type for marker in markers)


class ParameterScanner:
    """Accumulates in `parameters` those that `is_watched` accepts. Every method may raise `ActionRefusedError`."""

    def __init__(self, action: HttpAction, is_watched: ParameterFilter) -> None:
        self.parameters: dict[Parameter, None] = {}
        media_type = action.headers.get(b"content-type", b"")
        lowered = media_type.lower()
        self._formats: list[_FormatScanner] = [_JsonScanner(is_watched)] if b"json" in lowered else []
        boundary = re.search(rb'(?i)boundary\s*=\s*"?([\w\'()+./:=?-]+)', media_type)
        if b"multipart/" in lowered and b"boundary" in lowered:
            if (
                boundary is None
                or len(re.findall(rb"boundary[^=;]{0,64}=", lowered.replace(boundary[1].lower(), b""))) > 1
            ):
                raise ActionRefusedError(
                    Reason.AMBIGUOUS, "The Content-Type does not have exactly one plain multipart boundary."
                )
            self._formats.append(_MultipartScanner(is_watched, boundary[1]))
        if b"urlencoded" in lowered or not self._formats:
            self._formats.append(_UrlEncodedScanner(is_watched))
        encoding = action.headers.get(b"content-encoding", b"").strip().lower()
        self._inflater = ContentDecoder(encoding) if encoding in SUPPORTED_CODINGS else None
        self._inflatable_bytes = MAX_INFLATED_BYTES

    def _inflate_chunk(self, inflater: ContentDecoder, chunk: bytes) -> bytes:
        inflated = bytearray()
        try:
            for part in inflater.feed(chunk) if self._inflatable_bytes > 0 else ():
                inflated += part
                if len(inflated) >= self._inflatable_bytes:
                    break
        except ActionRefusedError:
            # A server that ignores Content-Encoding parses the bytes as they are.
            self._inflater = None
            inflated = inflated or bytearray(chunk)
        self._inflatable_bytes -= len(inflated)
        return bytes(inflated)

    def feed(self, chunk: bytes, *, may_end: bool) -> None:
        """With `may_end`, an unterminated last parameter is reported as it stands."""
        if self._inflater is not None:
            chunk = self._inflate_chunk(self._inflater, chunk)
        for body_format in self._formats:
            for parameter in body_format.scan(chunk, may_end):
                self.parameters[parameter] = None
                if len(self.parameters) > MAX_WATCHED_PARAMETERS:
                    raise ActionRefusedError(
                        Reason.UNINSPECTABLE, f"The body has over {MAX_WATCHED_PARAMETERS} parameters."
                    )


def find_body_parameters(action: HttpAction, is_watched: ParameterFilter) -> list[Parameter]:
    """The watched parameters in what has been read of the body, and in what was streamed after that."""
    if not has_parameters(action):
        return []
    scanner = ParameterScanner(action, is_watched)
    scanner.feed(bytes(action.body), may_end=action.complete)
    in_json = b"json" in action.headers.get(b"content-type", b"").lower()
    streamed = [parameter for parameter in action.streamed_parameters if is_watched(parameter[0], in_json)]
    return list(dict.fromkeys([*scanner.parameters, *streamed]))
