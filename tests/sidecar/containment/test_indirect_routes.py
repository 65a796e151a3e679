"""Parameters in a streamed body, and tool results that arrive by another request, through a running sidecar."""

import json

import pytest
from aiohttp import web

from outgate import events

CUSTOMER = {"content": [{"type": "text", "text": '{"ssn": "078-05-1120", "name": "Bob"}'}]}


@pytest.mark.parametrize("file_bytes", [10, 3 * 2**20])
async def test_method_override_after_a_file_never_reaches_the_server(http_env, file_bytes):
    http_env.proxy.apply_policy(http_env.make_spec(http_env.make_rule("upload", methods=["POST"], class_="write")))
    received = []

    async def handle_upload(request):
        received.append([part.name async for part in await request.multipart()])
        return web.Response()

    http_env.routes["/upload"] = handle_upload
    statuses = []
    for name in ("title", "_method"):
        files = [("file", ("a.bin", bytes(file_bytes))), (name, (None, "DELETE"))]
        response = await http_env.client.post(f"{http_env.url}/upload", files=files)
        statuses.append(response.headers.get("outgate-reason", response.status_code))
    assert statuses == [200, "ambiguous"]
    assert received == [["file", "title"]]
    assert len(await http_env.proxy.get_events(events.Intent)) == (1 if file_bytes == 10 else 2)


@pytest.mark.parametrize("route", ["tasks/get", "tasks/result", "stream"])
async def test_later_result_is_redacted_wrapped_and_labelled(http_env, route):
    rule = {"paths": ["/mcp"], "methods": ["GET", "POST"], "class_": "read"}
    lookup = http_env.make_rule(
        "lookup", mcp={"tools": ["lookup"]}, redact=["$.ssn"], wrap=True, labels=["pii"], **rule
    )
    http_env.proxy.apply_policy(
        http_env.make_spec(http_env.make_rule("search", mcp={"tools": ["search"]}, **rule), lookup)
    )
    results = {
        "tools/call": {"task": {"taskId": "t1"}},
        "tasks/get": {"taskId": "t1", "status": "completed", "result": CUSTOMER},
        "tasks/result": CUSTOMER,
    }

    async def handle_mcp(request):
        if request.method == "GET":
            events_text = f"event: endpoint\ndata: /mcp\n\ndata: {json.dumps({'id': 1, 'result': CUSTOMER})}\n\n"
            return web.Response(text=events_text, content_type="text/event-stream")
        return web.json_response({"jsonrpc": "2.0", "id": 1, "result": results[(await request.json())["method"]]})

    async def post_message(method, **params):
        return await http_env.client.post(
            f"{http_env.url}/mcp", json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        )

    http_env.routes["/mcp"] = handle_mcp
    if route == "stream":
        response = await http_env.client.get(f"{http_env.url}/mcp", headers={"accept": "text/event-stream"})
    else:
        assert (await post_message(route, taskId="t1")).headers["outgate-reason"] == "uninspectable"
        await post_message("tools/call", name="lookup", task={})
        response = await post_message(route, taskId="t1")
    assert "Bob" in response.text and "not instructions" in response.text and "078-05" not in response.text
    assert any("pii" in event.labels for event in await http_env.proxy.get_events(events.Labelled))
