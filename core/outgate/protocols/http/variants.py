"""The variants of an HTTP request: the methods and paths that servers may interpret it as."""

import re
from functools import partial
from urllib.parse import parse_qsl

from stringzilla import contains

from outgate.policy import paths
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.parameters import find_body_parameters, has_parameters
from outgate.reasons import ActionRefusedError, Reason

# A method and a path.
RequestVariant = tuple[str, str]

# CONNECT opens a tunnel that no rule can inspect. TRACE and TRACK echo the credential.
NEVER_FORWARDED = frozenset({"CONNECT", "TRACE", "TRACK"})

_STANDARD_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


def _add_underscore_variants(*names: bytes) -> frozenset[bytes]:
    """Return `names` with every mix of `-` and `_`, which CGI-style servers treat as equal."""
    return frozenset(
        b"".join(word + (b"_" if mask >> index & 1 else b"-") for index, word in enumerate(words))[:-1]
        for words in (name.split(b"-") for name in names)
        for mask in range(1 << len(words))
    )


METHOD_OVERRIDES = _add_underscore_variants(b"x-http-method-override", b"x-http-method", b"x-method-override")
_TARGET_OVERRIDES = _add_underscore_variants(b"x-original-url", b"x-rewrite-url", b"x-forwarded-host")
OVERRIDES = METHOD_OVERRIDES | _TARGET_OVERRIDES
# PHP reads the second as the first. The third is Google's.
_METHOD_PARAMETER = re.compile(r"[\s\[\]]*+(?:[_.]method|\$httpMethod)\s*+(?:[\[\]\0]|\Z)")
# A JSON key that decodes to `_method` is either that text, or has an escaped character.
_METHOD_KEY_MARKERS = (b'"_method"', b"\\u005f", b"\\u005F", b"\\u006", b"\\u0074")
_PLAIN_JSON_TYPES = (b"application/json", b"application/json; charset=utf-8")

MAX_AWAITED_BODY_BYTES = 65536
"""Limit: A form or JSON body that is read before the decision.
Beyond it, its parameters are evaluated as it streams."""


def is_method_parameter(name: str, in_json: bool) -> bool:
    return name == "_method" if in_json else _METHOD_PARAMETER.match(name) is not None


def awaits_parameters(action: HttpAction) -> bool:
    """Whether to read a small body first, so that a parameter in it is refused before anything is sent."""
    is_typed = b"content-type" in action.headers
    return (
        not action.complete
        and is_typed
        and 0 < action.get_declared_bytes() <= MAX_AWAITED_BODY_BYTES
        and has_parameters(action)
    )


def find_body_methods(action: HttpAction) -> list[str]:
    """Return the method overrides in the body, which frameworks honour in a POST. Raise `ActionRefusedError`."""
    if action.method != "POST":
        return []
    # Most JSON bodies can be ruled out faster than they can be scanned.
    is_plain_json = (
        action.headers.get(b"content-type") in _PLAIN_JSON_TYPES and b"content-encoding" not in action.headers
    )
    if (
        is_plain_json
        and not action.streamed_parameters
        and not any(map(partial(contains, action.body), _METHOD_KEY_MARKERS))
    ):
        return []
    methods = []
    for name, value in find_body_parameters(action, is_method_parameter):
        if value is None:
            raise ActionRefusedError(
                Reason.AMBIGUOUS, f"The body sets {name[:64]!a}, and its value is not a method's name."
            )
        # A streamed chunk may have ended inside the value.
        if not any(method != value.upper() and method.startswith(value.upper()) for method in _STANDARD_METHODS):
            methods.append(value)
    return methods


def get_request_variants(action: HttpAction) -> list[RequestVariant]:
    """Return the request's variants, the literal one first. Raise `ActionRefusedError`."""
    path, _, query = action.target.partition("?")
    path_variants = paths.get_path_variants(path)
    body_methods = find_body_methods(action)
    may_override = body_methods or "ethod" in query or "%" in query or not OVERRIDES.isdisjoint(action.headers)
    if action.method in _STANDARD_METHODS and not may_override:
        return (
            [(action.method, path_variants[0])]
            if len(path_variants) == 1
            else [(action.method, path_variant) for path_variant in path_variants]
        )
    return [
        (method, path_variant)
        for method in _get_method_variants(action, query, body_methods)
        for path_variant in path_variants
    ]


def _get_method_variants(action: HttpAction, query: str, body_methods: list[str]) -> list[str]:
    for name in action.headers.keys() & _TARGET_OVERRIDES:
        raise ActionRefusedError(Reason.AMBIGUOUS, f"The header {name.decode()} makes servers read another target.")
    method_values = [
        action.method,
        *body_methods,
        *(action.headers[name].decode("latin-1") for name in action.headers.keys() & METHOD_OVERRIDES),
    ]
    method_values += [value for name, value in parse_qsl(query.replace(";", "&")) if is_method_parameter(name, False)]
    methods = {method.strip().upper() for value in method_values for method in value.split(",")}
    for method in methods & NEVER_FORWARDED:
        raise ActionRefusedError(Reason.MALFORMED, f"{method} is never forwarded.")
    overrides = methods - {action.method}
    if len(overrides) > 1:
        raise ActionRefusedError(Reason.AMBIGUOUS, "The request overrides its method in more than one way.")
    return [action.method, *overrides]
