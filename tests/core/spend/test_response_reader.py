import json
import random

import pytest

from outgate.spend.response_reader import MAX_USAGE_DOCUMENT_BYTES, UsageReader
from tests.support.model_apis import RESPONSES_USAGE, build_message_events, build_response, encode_events

CHAT = {"stream": True, "stream_options": {"include_usage": True}}
LARGE_RESPONSE = {"output": [{"usage": {"input_tokens": 1}}, "é" * MAX_USAGE_DOCUMENT_BYTES], "usage": RESPONSES_USAGE}
GEMINI_DOCUMENT = build_response("m:generateContent", {})
RESPONSES = {
    "long stream": encode_events(*build_message_events("m", 2000)),
    "crlf": [event.replace(b"\n", b"\r\n") for event in build_response("m:stream", {})],
    "chat": build_response("/chat/completions", CHAT),
    "converse": build_response("/converse-stream", {}),
    "invoke": build_response("/invoke-with-response-stream", {}),
    "array": [json.dumps([{"usageMetadata": {"promptTokenCount": 1}}, GEMINI_DOCUMENT], indent=2).encode()],
    "lone surrogate": [json.dumps({"output": "\ud800", "usage": RESPONSES_USAGE}).encode()],
    "large document": [json.dumps(LARGE_RESPONSE).encode()],
    "large event": encode_events({"type": "response.completed", "response": LARGE_RESPONSE}),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_usage_is_found_in_any_chunking(name):
    data, generator = b"".join(RESPONSES[name]), random.Random(20)
    for max_size in (len(data) // 500 + 2, 70_000, len(data)):
        reader, offset = UsageReader(), 0
        while offset < len(data):
            reader.feed(data[offset : (offset := offset + generator.randint(1, max_size))])
        report = reader.finish(is_complete=True)
        [counts] = report.get_counts(cache_is_extra=name in ("long stream", "invoke"))
        assert (counts.input, counts.cached, counts.output, report.is_final) == (1000, 600, 200, True)


@pytest.mark.parametrize("name", ["long stream", "crlf", "chat", "converse", "invoke", "large event"])
def test_stream_that_is_cut_has_no_final_usage(name):
    reader, data = UsageReader(), b"".join(RESPONSES[name])
    reader.feed(data[: len(data) // 2])
    assert not reader.finish(is_complete=False).is_final


def test_error_event_is_recognized():
    reader = UsageReader()
    reader.feed(b"".join(encode_events({"type": "response.failed", "response": {"error": {"code": "server_error"}}})))
    assert reader.finish(is_complete=True).has_failed
