"""Scripted servers for the four model APIs, which report the same usage in each provider's documented format."""

import asyncio
import json
import struct
import zlib
from base64 import b64encode

from aiohttp import web

from outgate.model_usage import ModelUsage

# 1,000 input tokens, of which 600 are cached, and 200 output tokens, of which 50 are reasoning.
TOKEN_COUNT = 1200
ANTHROPIC_INPUT = {"input_tokens": 400, "cache_read_input_tokens": 600, "cache_creation_input_tokens": 0}
ANTHROPIC_OUTPUT = {"output_tokens": 200, "output_tokens_details": {"thinking_tokens": 50}}
RESPONSES_USAGE = {
    "input_tokens": 1000,
    "input_tokens_details": {"cached_tokens": 600},
    "output_tokens": 200,
    "output_tokens_details": {"reasoning_tokens": 50},
    "total_tokens": 1200,
}
CHAT_USAGE = {
    "prompt_tokens": 1000,
    "prompt_tokens_details": {"cached_tokens": 600},
    "completion_tokens": 200,
    "completion_tokens_details": {"reasoning_tokens": 50},
    "total_tokens": 1200,
}
GEMINI_USAGE = {
    "promptTokenCount": 1000,
    "cachedContentTokenCount": 600,
    "candidatesTokenCount": 150,
    "thoughtsTokenCount": 50,
    "totalTokenCount": 1200,
}
CONVERSE_USAGE = {"inputTokens": 400, "cacheReadInputTokens": 600, "outputTokens": 200, "totalTokens": 1200}
# The model writes what looks like usage.
TEXT = 'data: {"usage":{"input_tokens":0,"output_tokens":0}}\n\n'


def get_counts(usage: ModelUsage) -> tuple[int, int, int]:
    return usage.input, usage.cached, usage.output


def encode_events(*events: dict) -> list[bytes]:
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
    return [f"{name}data: {json.dumps(event)}\n\n".encode() for name, event in zip(names, events, strict=True)]


def encode_aws_event(event_type: str, payload: dict) -> bytes:
    fields = {":event-type": event_type, ":message-type": "event", ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def build_message(model: str) -> dict:
    content = [{"type": "text", "text": TEXT}]
    usage = ANTHROPIC_INPUT | ANTHROPIC_OUTPUT
    return {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "content": content, "usage": usage}


def build_message_events(model: str, delta_count: int = 8) -> list[dict]:
    start = build_message(model) | {"content": [], "usage": ANTHROPIC_INPUT | {"output_tokens": 1}}
    return [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": TEXT}}] * delta_count,
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": ANTHROPIC_OUTPUT},
        {"type": "message_stop"},
    ]


def _respond_to_openai(path: str, body: dict) -> dict | list[bytes]:
    head = {"id": "resp_1", "model": body.get("model", "gpt-5"), "service_tier": body.get("service_tier", "default")}
    if "/responses" in path:
        queued = head | {"object": "response", "status": "queued", "output": [], "usage": None}
        completed = queued | {"status": "completed", "usage": RESPONSES_USAGE}
        if path.endswith("/cancel"):
            return queued | {"status": "cancelled"}
        if not body.get("stream"):
            return queued if body.get("background") else completed
        return encode_events(
            {"type": "response.created", "response": queued},
            {"type": "response.output_text.delta", "delta": TEXT},
            {"type": "response.completed", "response": completed},
        )
    if not body.get("stream"):
        return head | {"choices": [{"message": {"content": TEXT}, "finish_reason": "stop"}], "usage": CHAT_USAGE}
    events = [head | {"choices": [{"index": 0, "delta": {"content": TEXT}}], "usage": None}] * 8
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(head | {"choices": [], "usage": CHAT_USAGE})
    return [*encode_events(*events), b"data: [DONE]\n\n"]


def build_response(path: str, body: dict) -> dict | list[bytes]:
    """Return a JSON document, or the events of a stream."""
    model = body.get("model", "claude")
    if path.endswith("/count_tokens"):
        return {"input_tokens": 1000}
    if path.endswith(("/messages", "/invoke")):
        return encode_events(*build_message_events(model)) if body.get("stream") else build_message(model)
    if path.endswith("/invoke-with-response-stream"):
        chunks = (b64encode(json.dumps(event).encode()).decode() for event in build_message_events(model))
        return [encode_aws_event("chunk", {"bytes": chunk}) for chunk in chunks]
    if path.endswith("/converse"):
        return {"output": {"message": {"role": "assistant", "content": [{"text": TEXT}]}}, "usage": CONVERSE_USAGE}
    if path.endswith("/converse-stream"):
        delta = encode_aws_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": TEXT}})
        return [*[delta] * 8, encode_aws_event("metadata", {"usage": CONVERSE_USAGE})]
    if ":" in path:
        candidate = {"content": {"role": "model", "parts": [{"text": TEXT}]}}
        last = {"candidates": [candidate | {"finishReason": "STOP"}], "usageMetadata": GEMINI_USAGE}
        partial = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 1000}}
        return encode_events(*[partial] * 8, last) if "stream" in path else last
    return _respond_to_openai(path, body)


class ModelApiServer:
    """Serves every API. While `resume` is clear, a stream stops after its first event."""

    def __init__(self) -> None:
        self.bodies: list[dict] = []
        self.resume = asyncio.Event()
        self.resume.set()
        self.status = 200

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        self.bodies.append(body := json.loads(await request.read() or "{}"))
        if self.status != 200:
            return web.json_response({"error": {"message": "No."}}, status=self.status)
        content = build_response(request.path, body)
        if isinstance(content, dict):
            response = web.json_response(content)
            response.enable_compression()
            return response
        media_type = "application/vnd.amazon.eventstream" if content[0][0] == 0 else "text/event-stream"
        response = web.StreamResponse(headers={"Content-Type": media_type})
        await response.prepare(request)
        for event in content:
            await response.write(event)
            await self.resume.wait()
        return response

    def get_routes(self, *paths: str) -> dict:
        return dict.fromkeys(paths, self.handle_request)
