"""A scripted model behind the Anthropic Messages, OpenAI Responses and Chat Completions APIs."""

import asyncio
import itertools
import json
from typing import Any, NamedTuple

from aiohttp import web

FINAL_ANSWER = "All done."


class Call(NamedTuple):
    tool: str
    arguments: dict


class ScriptedModel:
    """Each turn waits for the test's next `Call`, or None to finish. `results` gets what the model reads of each."""

    def __init__(self) -> None:
        self.steps: asyncio.Queue[Call | None] = asyncio.Queue()
        self.results: asyncio.Queue[str] = asyncio.Queue()
        self._ids = itertools.count(1)

    async def call_tool(self, tool: str, **arguments: Any) -> str:
        self.steps.put_nowait(Call(tool, arguments))
        return await self.results.get()

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        responders = {
            "/v1/messages": self._respond_to_messages,
            "/v1/responses": self._respond_to_responses,
            "/v1/chat/completions": self._respond_to_chat,
        }
        if request.method != "POST" or request.path not in responders:
            return web.Response(status=404)
        return await responders[request.path](json.loads(await request.content.read()))

    async def _take_step(self, body: dict, results: list) -> Call | None:
        """A request without tools is a client's own, such as for a title."""
        if not body.get("tools"):
            return None
        if results:
            self.results.put_nowait(json.dumps(results[-1]))
        return await self.steps.get()

    async def _respond_to_messages(self, body: dict) -> web.Response:
        blocks = [block for item in body["messages"] if isinstance(item["content"], list) for block in item["content"]]
        call = await self._take_step(body, [block for block in blocks if block["type"] == "tool_result"])
        id = next(self._ids)
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": FINAL_ANSWER}
        if call:
            block = {"type": "tool_use", "id": f"toolu_{id}", "name": f"mcp__shop__{call.tool}", "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": body["model"], "content": []}
        return _build_event_stream(
            {"type": "message_start", "message": message | {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        )

    async def _respond_to_responses(self, body: dict) -> web.Response:
        call = await self._take_step(body, [item for item in body["input"] if "output" in item])
        id = next(self._ids)
        content = [{"type": "output_text", "text": FINAL_ANSWER, "annotations": []}]
        item = {"type": "message", "id": f"msg_{id}", "role": "assistant", "status": "completed", "content": content}
        if call:
            item = {"type": "function_call", "id": f"fc_{id}", "call_id": f"call_{id}", "name": call.tool}
            item["arguments"] = json.dumps(call.arguments)
            if body.get("stream"):  # Codex groups the tools of an MCP server.
                item["namespace"] = "mcp__shop"
        response = {"id": f"resp_{id}", "object": "response", "created_at": 0, "model": body["model"], "output": [item]}
        response["usage"] = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        if not body.get("stream"):
            return web.json_response(response | {"status": "completed"})
        return _build_event_stream(
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": response},
        )

    async def _respond_to_chat(self, body: dict) -> web.Response:
        call = await self._take_step(body, [item for item in body["messages"] if item["role"] == "tool"])
        id = next(self._ids)
        message: dict[str, Any] = {"role": "assistant", "content": None if call else FINAL_ANSWER}
        if call:
            function = {"name": call.tool, "arguments": json.dumps(call.arguments)}
            message["tool_calls"] = [{"id": f"call_{id}", "type": "function", "function": function}]
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
        return web.json_response({"id": f"chat_{id}", "object": "chat.completion", "model": "m", "choices": [choice]})


def _build_event_stream(*events: dict) -> web.Response:
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")
