"""Matches gRPC by service and method.

Reference: HTTP / gRPC

Messages are not read, so streams pass as they arrive. gRPC-Web matches too, and a deny rule also matches the same call
in Connect's and Twirp's forms. Health checks and reflection must be listed like any service.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any
from urllib.parse import quote

from outgate.action import ActionPart
from outgate.model.base import Effect
from outgate.model.http import GrpcSpec
from outgate.policy.findings import FindingCollector
from outgate.policy.paths import format_variant
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers import (
    ExampleRequest,
    FillPattern,
    MatcherKind,
    RefusalResponse,
    format_refusal_message,
)
from outgate.protocols.http.matchers.normalization import NamePatterns
from outgate.reasons import ActionRefusedError

_GRPC_PATH = re.compile(r"/([\w.]+)/(\w+)", re.ASCII)
# Connect and Twirp accept the same calls with other content types, by GET, and under a path prefix.
_COMPATIBLE_PATH = re.compile(r"/([^/]+)/([^/]+)/?\Z")
# From HTTP status to gRPC status. The default is PERMISSION_DENIED.
_STATUS_CODES = {400: 3, 409: 10, 413: 8, 428: 9, 202: 9, 429: 8, 500: 13, 502: 14, 503: 14}


class GrpcCall(ActionPart, frozen=True, kw_only=True):
    service: str
    method: str


def _create_call(match: re.Match[str]) -> GrpcCall:
    return GrpcCall(summary=f"the call {match[1][:200]}/{match[2][:100]}", service=match[1], method=match[2])


def _validate_name(text: str) -> str:
    if not re.fullmatch(r"[\w.*]+", text, re.ASCII):
        raise ValueError(f'"{text}" is not a name; write the service and the method apart, with no slash')
    return text


class GrpcMatcher:
    permits = "gRPC calls"

    def __init__(self, spec: GrpcSpec, effect: Effect, report: FindingCollector) -> None:
        self._denies = denies = effect is Effect.DENY
        self._services = NamePatterns(
            report.for_field("services").parse_items(spec.services, _validate_name), normalized=denies
        )
        self._methods = NamePatterns(
            report.for_field("methods").parse_items(spec.methods, _validate_name), normalized=denies
        )
        for field in ("services", "methods"):
            if not getattr(spec, field):
                report.for_field(field).add_error('the list is empty; add a name, or "*" for all')

    def parse_parts(self, action: HttpAction, path: str) -> Sequence[ActionPart]:
        is_grpc = action.headers.get(b"content-type", b"").lower().startswith(b"application/grpc")
        if is_grpc and "?" not in action.target and (match := _GRPC_PATH.fullmatch(path)):
            return (_create_call(match),)
        if (
            self._denies
            and (match := _COMPATIBLE_PATH.search(format_variant(path)))
            and self.matches(call := _create_call(match))
        ):
            return (call,)
        return ()

    def matches(self, part: ActionPart) -> bool:
        return isinstance(part, GrpcCall) and part.service in self._services and part.method in self._methods


def _format_refusal(action: HttpAction, refusal: ActionRefusedError, problem: bytes) -> RefusalResponse | None:
    if not action.headers.get(b"content-type", b"").startswith(b"application/grpc"):
        return None
    message = quote(format_refusal_message(refusal), safe=" :,/\"'").encode()
    status = b"%d" % _STATUS_CODES.get(refusal.reason.status, 7)
    return RefusalResponse(200, b"application/grpc", b"", [(b"grpc-status", status), (b"grpc-message", message)])


def _generate_examples(
    spec: GrpcSpec, arguments: dict[str, Any], fill_pattern: FillPattern
) -> Iterator[ExampleRequest]:
    for service, method in product(spec.services, spec.methods):
        yield ExampleRequest("POST", fill_pattern(f"/{service}/{method}"), b"", "application/grpc")


KIND = MatcherKind[GrpcSpec](
    name="grpc",
    get_spec=lambda rule: rule.grpc,
    build=GrpcMatcher,
    default_methods=frozenset({"POST"}),
    default_paths=None,
    cel_variables={"service": "string", "method": "string"},
    guard_document=None,
    streams=True,
    supports_upgrade=False,
    reads_query=False,
    checks_variants=False,
    has_tool_results=False,
    format_refusal=_format_refusal,
    generate_examples=_generate_examples,
)
