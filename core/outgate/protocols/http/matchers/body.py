"""Parsing of a request's body and query for matchers and conditions. Ambiguous input is refused.

Reference: HTTP / Request bodies

A rule reads JSON or a URL-encoded form, in UTF-8, plain or in gzip, deflate, br or zstd. A `schema` sees a missing body
as `null`. These are refused, because servers could parse them in two ways:

- A repeated JSON key, or an evaluated parameter that is repeated or follows a semicolon.
- A key that differs from an evaluated one only in case or punctuation (`Force`, `max_size` for `maxSize`, `id[]`), if
  both appear or the decision would change.
- JSON that is labelled as a form, which `curl -d` sends unless it is given a `Content-Type`.
- A NUL character in a value that `when` reads.
"""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, NoReturn
from urllib.parse import parse_qsl

import jiter
from stringzilla import count_byteset

from outgate.action import ActionPart, BodyNeededError
from outgate.content_codings import SUPPORTED_CODINGS, ContentDecoder
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.normalization import KeySet, get_root_name
from outgate.reasons import ActionRefusedError, Reason

MAX_BODY_BYTES = 32 * 2**20
"""Limit: An inspected body, before and after decompression. Beyond it, the request is refused with `uninspectable`."""
MAX_DEPTH = 128
"""Limit: Nesting levels of inspected JSON. Beyond it, the request is refused with `uninspectable`."""
MAX_PUNCTUATION = 500_000
"""Limit: Commas and opening brackets in inspected JSON, outside its strings. Beyond it, a request is refused with
`uninspectable`, and a response vouches for nothing, or is refused if a rule must rewrite it.
"""
MAX_PARAMETERS = 1000
"""Limit: Parameters in an inspected query or form. Beyond it, the request is refused with `uninspectable`."""
MAX_PARTS = 100
"""Limit: GraphQL root fields or MCP messages in one request. Beyond it, or if their number times the body's size
exceeds 32 MiB, the request is refused with `uninspectable`.
"""


_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
KUBERNETES_PROTOBUF = b"application/vnd.kubernetes.protobuf"
_KUBERNETES_PATH = re.compile(r"/(?:api/v1|apis/[^/]+/v\d\w*)/")
_CONTENT_TYPE = re.compile(
    rb"(?:application/(?:[a-z0-9.+-]+\+)?(?P<json>json|x-amz-json-1\.[01])|application/x-www-form-urlencoded)"
    rb' *(?:; *charset=("?)(?:utf-?8|us-ascii)\2 *)?;?',
    re.IGNORECASE,
)


class ParsedBody(NamedTuple):
    """`keys` has the keys at every depth. `size` is after decompression, and is 0 for no body."""

    value: Any = None
    keys: frozenset[str] = frozenset()
    size: int = 0
    form: FormParameters | None = None


class FormParameters(NamedTuple):
    """A parsed query or form. `ambiguous_names` are those that repeat or follow a semicolon."""

    values: dict[str, str]
    ambiguous_names: frozenset[str]

    def get_unambiguous_values(self, evaluated_keys: KeySet | None) -> dict[str, str]:
        """Return `values`. Raise `ActionRefusedError` if one of `evaluated_keys` (None for all) is ambiguous."""
        for name in self.ambiguous_names:
            if evaluated_keys is None or name in evaluated_keys:
                raise ActionRefusedError(
                    Reason.AMBIGUOUS, f"Servers could read the parameter {name[:64]!a} in two ways."
                )
        return self.values


def create_uninspectable_error(reason: str) -> ActionRefusedError:
    return ActionRefusedError(Reason.UNINSPECTABLE, f"A rule must inspect this request, and {reason}.")


def require_complete_body(action: HttpAction) -> None:
    """Raise `BodyNeededError` for an incomplete body, or `ActionRefusedError` at once if it is too large to inspect."""
    if not action.complete:
        length = action.headers.get(b"content-length", b"")[:20]
        if len(action.body) >= MAX_BODY_BYTES or (length.isdigit() and int(length) > MAX_BODY_BYTES):
            raise _create_size_error()
        raise BodyNeededError


def read_body(action: HttpAction) -> ParsedBody:
    """Return the parsed body. The result is cached on `action` and must not be mutated."""
    require_complete_body(action)
    if not action.body:
        return ParsedBody()
    return action.parse_once(_parse_body)


def read_query(action: HttpAction) -> FormParameters:
    query = action.target.partition("?")[2]
    if "#" in query:
        raise create_uninspectable_error("its query contains a raw #")
    return _parse_form(query) if query else FormParameters({}, frozenset())


def check_part_limits[Parts: Sequence[ActionPart]](parts: Parts, body_size: int) -> Parts:
    """Limit the number of `parts`, and its product with `body_size`, since a condition runs once per part."""
    if len(parts) > MAX_PARTS:
        raise create_uninspectable_error(f"it asks for over {MAX_PARTS} operations at once")
    if len(parts) * body_size > MAX_BODY_BYTES:
        raise create_uninspectable_error(f"its {len(parts)} parts times its size is over {MAX_BODY_BYTES >> 20} MiB")
    return parts


def has_excess_punctuation(document: bytes) -> bool:
    """Return whether JSON `document` has too many values to decode in bounded memory."""
    if len(document) <= MAX_PUNCTUATION or count_byteset(document, ",[{") <= MAX_PUNCTUATION:
        return False
    # Each comma or bracket is followed by at most a key and a value.
    structure, string_count = _JSON_STRING.subn(b"", document, count=2 * MAX_PUNCTUATION + 1)
    return string_count > 2 * MAX_PUNCTUATION or bool(count_byteset(structure, ",[{") > MAX_PUNCTUATION)


def parse_json(text: str) -> Any:
    return _parse_document(text.encode(errors="surrogatepass")).value


def _parse_document(data: bytes) -> ParsedBody:
    if has_excess_punctuation(data):
        raise create_uninspectable_error(f"its JSON has over {MAX_PUNCTUATION:,} commas and brackets")
    try:
        value = jiter.from_json(data, allow_inf_nan=False, cache_mode="keys", catch_duplicate_keys=True)
    except ValueError:
        value = _decode_irregular_json(data)
    return ParsedBody(value, _collect_keys_within_depth(value), len(data))


def _decode_irregular_json(data: bytes) -> Any:
    """Raise the specific refusal, or decode an escaped lone surrogate, which JavaScript writes and jiter rejects."""
    try:
        return _DECODER.decode(_decode_utf8(data))
    except RecursionError:
        raise _create_depth_error() from None
    except ValueError as error:
        raise create_uninspectable_error(f"its JSON is not valid ({error})") from None


def _decode_utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise create_uninspectable_error("its body is not UTF-8") from None


def _parse_body(action: HttpAction) -> ParsedBody:
    data = bytes(action.body)
    content_type, encoding = action.headers.get(b"content-type", b""), action.headers.get(b"content-encoding", b"")
    type_match = _CONTENT_TYPE.fullmatch(content_type)
    if type_match is None and not encoding and _KUBERNETES_PATH.match(action.target):
        value = _parse_kubernetes_body(data, content_type)
        if value is not None:
            return ParsedBody(value, _collect_keys_within_depth(value), len(data))
    if type_match is None:
        content_type_text = content_type[:100].decode("latin-1")
        raise create_uninspectable_error(
            f"its Content-Type ({content_type_text!a}) is neither JSON nor a URL-encoded form, in UTF-8"
        )
    data = decode_body(action)
    if len(data) > MAX_BODY_BYTES:
        raise _create_size_error()
    if type_match["json"]:
        return _parse_document(data)
    text = _decode_utf8(data)
    if not re.match(r"[\w%&.*~+$-]", text, re.ASCII):
        raise create_uninspectable_error(
            "its body is labelled as a form but could be read as JSON; send application/json"
        )
    form = _parse_form(text)
    return ParsedBody(form.values, frozenset(form.values), len(data), form)


def decode_body(action: HttpAction) -> bytes:
    """Return the body without its content coding."""
    data, encoding = bytes(action.body), action.headers.get(b"content-encoding", b"").lower()
    return data if encoding in (b"", b"identity") else _decompress(data, encoding)


def _parse_kubernetes_body(data: bytes, content_type: bytes) -> Any:
    """Return a body in protobuf, or in JSON with no Content-Type, as kubectl sends them. Otherwise return None."""
    try:
        if content_type == KUBERNETES_PROTOBUF:
            from outgate.protocols.http.matchers.kubernetes_protobuf import decode_object

            return decode_object(data)
        # Another server could read an untyped body as a form, in which & starts a parameter.
        return None if content_type or b"&" in data else parse_json(data.decode())
    except ValueError as error:
        raise create_uninspectable_error(f"its body is not a Kubernetes object ({error})") from None


def _decompress(data: bytes, encoding: bytes) -> bytes:
    """Servers differ on whether they read past the first stream, so there must be exactly one."""
    if encoding not in SUPPORTED_CODINGS:
        raise create_uninspectable_error("its Content-Encoding is not one of gzip, deflate, br and zstd")
    decoder, decoded = ContentDecoder(encoding), bytearray()
    with suppress(ActionRefusedError):
        for chunk in decoder.feed(data):
            decoded += chunk
            if len(decoded) > MAX_BODY_BYTES or decoder.stream_count > 1:
                break
        else:
            if decoder.ended:
                return bytes(decoded)
    if len(decoded) > MAX_BODY_BYTES:
        raise _create_size_error()
    raise create_uninspectable_error(f"its body is not one complete {encoding.decode()} stream")


def _parse_form(text: str) -> FormParameters:
    if text.count("&") + text.count(";") >= MAX_PARAMETERS:
        raise create_uninspectable_error(f"it has over {MAX_PARAMETERS} parameters")
    try:
        pairs = parse_qsl(text, keep_blank_values=True, errors="strict")
    except ValueError:
        raise create_uninspectable_error("a parameter is not UTF-8") from None
    values: dict[str, str] = {}
    ambiguous_names = set()
    for name, value in pairs:
        if name in values:
            ambiguous_names.add(name)
        values[name] = value
        # Rack 2 reads [name] as name.
        if name.startswith(("[", "]")):
            ambiguous_names.add(get_root_name(name))
    if ";" in text:
        split = parse_qsl(text.replace(";", "&"), keep_blank_values=True)
        ambiguous_names |= {name for name, _ in set(split) ^ set(pairs)}
    return FormParameters(values, frozenset(ambiguous_names))


def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ActionRefusedError(
            Reason.AMBIGUOUS, "The request sets one key twice, and servers differ on which counts."
        )
    return result


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


_DECODER = json.JSONDecoder(object_pairs_hook=build_unique_dict, parse_constant=_reject_constant)


def _collect_keys_within_depth(value: Any) -> frozenset[str]:
    """Visit one level at a time, which leaves most of the iteration to C. Refuse a `value` over `MAX_DEPTH`."""
    keys: set[str] = set()
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        objects = [item for item in level if type(item) is dict]
        arrays = [item for item in level if type(item) is list]
        if not (objects or arrays):
            return frozenset(keys)
        keys.update(*objects)
        level = [*chain.from_iterable(map(dict.values, objects)), *chain.from_iterable(arrays)]
    raise _create_depth_error()


def _create_depth_error() -> ActionRefusedError:
    return create_uninspectable_error(f"its JSON is nested over {MAX_DEPTH} deep")


def _create_size_error() -> ActionRefusedError:
    return create_uninspectable_error(f"its body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def read_evaluated_body(action: HttpAction, keys: KeySet, query_keys: KeySet) -> ParsedBody:
    """Return the body for a condition that reads `keys`. Refuse one of them in the query, unless in `query_keys`."""
    body = read_body(action)
    if body.form:
        body.form.get_unambiguous_values(keys)
        if "_method" in body.keys:
            raise ActionRefusedError(Reason.AMBIGUOUS, "The form overrides the request's method.")
    for name in read_unevaluated_query(action, query_keys):
        if name in keys or get_root_name(name) in keys:
            detail = f"A rule evaluates {name[:64]!a} in the body, and servers may read it from the query instead."
            raise ActionRefusedError(Reason.AMBIGUOUS, detail)
    return body


def read_unevaluated_query(action: HttpAction, query_keys: KeySet) -> dict[str, str]:
    """The query parameters outside `query_keys`, which a server may merge into the body's."""
    query = read_query(action)
    parameters = dict.fromkeys(query.ambiguous_names, "") | query.values
    return {name: value for name, value in parameters.items() if name not in query_keys}


def create_merge_refusal(names: Iterable[str], source: str) -> ActionRefusedError:
    formatted_names = ", ".join(ascii(name[:64]) for name in sorted(names)[:5])
    detail = (
        "Servers may merge the query with the body, "
        f"and the rule's result changes with {formatted_names} from the {source}."
    )
    return ActionRefusedError(Reason.AMBIGUOUS, detail)
