"""Fuzz targets for metering. Any request or response has a count, and only a refusal is raised."""

import json
from contextlib import suppress

from outgate.model_usage import ModelCall
from outgate.reasons import ActionRefusedError
from outgate.spend.calls import parse_model_call
from outgate.spend.pricing import CallPricer
from outgate.spend.response_reader import UsageReader
from outgate_sidecar.http.scrubbing.usage_events import UsageEventScrubber
from tests.fuzz.registry import register_target
from tests.fuzz.responses import SECRET_REGISTRY, check_scrubber
from tests.support.model_apis import build_response
from tests.support.policies import build_http_request

PATHS = {
    "anthropic": "/messages",
    "openai": "/chat/completions",
    "gemini": "/models/m:stream",
    "bedrock": "/model/m/converse-stream",
}
CALL = {"model": "m", "max_tokens": 1, "messages": [], "stream": True, "stream_options": {"include_usage": True}}
STREAMS = [b"\11" + b"".join(build_response(path, CALL)[-3:]) for path in PATHS.values()]


@register_target(json.dumps(CALL | {"n": "2", "speed": "fast", "fallbacks": [{"model": "n", "max_tokens": 1e3}]}))
def model_request(data):
    for api, path in PATHS.items():
        with suppress(ActionRefusedError):
            call = parse_model_call(api, build_http_request(f"POST {path}", data))
            assert CallPricer((), call, 0).compute_upper_bound().output > 0


@register_target(*STREAMS)
def model_response(data):
    reader, size = UsageReader(), (data[0] if data else 0) or 1
    for offset in range(1, len(data), size):
        reader.feed(data[offset : offset + size])
    report, pricer = reader.finish(is_complete=True), CallPricer((), ModelCall("openai", ("gpt-5",)), 0)
    if parts := report.get_counts(cache_is_extra=bool(size % 2)):
        assert (pricer.price_usage(parts, report.tier, estimated=False)[0].microdollars or 0) >= 0
    check_scrubber(UsageEventScrubber(SECRET_REGISTRY, None, reader.feed), data)
