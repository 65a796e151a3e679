"""Fuzz targets for upstream responses. For any chunking, no secret passes and only a refusal is raised."""

import gzip
import zlib
from contextlib import suppress

import brotli

from outgate.protocols.http.matchers.mcp import filter_listing
from outgate.reasons import ActionRefusedError
from outgate.secret import Secret
from outgate_sidecar.http.byte_ranges import ByteRange, RangeSlicer, parse_range_header, resolve_ranges
from outgate_sidecar.http.quotas import ByteQuota
from outgate_sidecar.http.scrubbing.codings import CodingScrubber, parse_codings
from outgate_sidecar.http.scrubbing.documents import DocumentScrubber
from outgate_sidecar.http.scrubbing.grpc import GrpcScrubber
from outgate_sidecar.http.scrubbing.resources import ScrubberResources
from outgate_sidecar.http.scrubbing.scrubber import Scrubber
from outgate_sidecar.http.scrubbing.websocket import WebSocketScrubber
from outgate_sidecar.masking.registry import SecretRegistry
from tests.fuzz.registry import register_target, split_fields
from tests.support.sample_policy import SAMPLE_SPEC
from tests.support.session import SimulatedSession, build_request

SECRET = b"sk-hunter2"
SECRET_REGISTRY = SecretRegistry()
SECRET_REGISTRY.add("api", Secret(SECRET))
POLICY = SimulatedSession(SAMPLE_SPEC).policy
CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "get_a"}}


def check_scrubber(scrubber, data):
    """Assert that `scrubber` removes the secret. The first byte of `data` is the chunk size."""
    chunks, size = [], (data[0] if data else 0) or 1
    with suppress(ActionRefusedError):
        for offset in range(1, len(data), size):
            chunks += scrubber.feed(data[offset : offset + size])
        chunks += scrubber.finish()
    assert SECRET not in b"".join(chunks)


@register_target(b"\3a sk-sk-hunter2sk-hunter2 b")
def plain_body(data):
    check_scrubber(Scrubber(SECRET_REGISTRY), data)


@register_target(b"\2sk-%68un\\u0074er&#50; c2st\\naHVudGVyMg== sk-hun=\r\nter2 ghs_1_" + b"a1." * 13)
def escaped_body(data):
    check_scrubber(Scrubber(SECRET_REGISTRY.create_view(token_formats=True)), data)


@register_target(b"bytes=0-4, 3-9, 20-, -6", b"bytes=300-")
def range_header(data):
    content = bytes(range(256))
    if ranges := parse_range_header(data):
        parts = resolve_ranges(ranges, ByteRange(0, len(content)), len(content), 16)
        slicer = RangeSlicer(parts, 0, len(content), None)
        length = int(dict(slicer.build_headers())[b"Content-Length"])
        body = b"".join(slicer.slice_chunk(content[start : start + 7]) for start in range(0, len(content), 7))
        assert slicer.complete and len(body) == length
        assert all(content[start:end] in body for start, end in parts)


@register_target(
    b"gzip\n\7" + gzip.compress(SECRET, 0, mtime=0),
    b"deflate, br\n\3" + brotli.compress(zlib.compress(SECRET)),
    b"zstd\n\5\x28\xb5\x2f\xfd\x20\x0a\x51\0\0" + SECRET,
)
def coded_body(data):
    coding, body = split_fields(data, 2)
    for accepted in (b"*", b""):
        with suppress(ActionRefusedError):
            scrubber = CodingScrubber(SECRET_REGISTRY, parse_codings(coding), accept_encoding=accepted)
            scrubber.set_resources(ScrubberResources(ByteQuota(2**20, "tests")), None)
            check_scrubber(scrubber, body)


@register_target(b"\3\0\0\0\0\x0a" + SECRET + b"\1\0\0\0\x15" + zlib.compress(SECRET, 0))
def grpc_body(data):
    check_scrubber(GrpcScrubber(SECRET_REGISTRY, b"deflate"), data)


@register_target(b"\3\x01\x05sk-hu\x89\x01a\x80\x05nter2\x82\x0a" + SECRET + b"\x88\x0c\x03\xe8" + SECRET)
def websocket(data):
    check_scrubber(WebSocketScrubber(SECRET_REGISTRY), data)


@register_target(b'\5event: a\r\ndata: {"a":\ndata: "sk-hunter2"}\n\n: b\r\rdata: [DONE]\n\n')
def event_stream(data):
    check_scrubber(DocumentScrubber(SECRET_REGISTRY, b"text/event-stream", [bytes.strip], strict=True), data)


@register_target(
    '{"email": "a@b.test", "list": [{"iban": "c"}]}',
    '{"id":1,"result":{"content":[{"type":"text","text":"{\\"iban\\": 1}"}],"structuredContent":{"iban":2}}}',
    '{"id":1,"result":{"tools":[{"name":"get_a"},{"name":"drop"}],"resources":[{"uri":"file:///a"}]}}',
)
def document(data):
    session = SimulatedSession({})
    session.policy = POLICY
    for action in (build_request("GET", "crm.test"), build_request("POST", "tools.test", CALL)):
        decision = session.evaluate_action(action)
        assert decision.effect == "allow"
        with suppress(ActionRefusedError):
            session.apply_response(action, decision, data)
    filter_listing(POLICY, session.state, build_request("POST", "mcp.test", CALL | {"method": "tools/list"}), data)
