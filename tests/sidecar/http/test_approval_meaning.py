"""An approval is bound to what a request means, and the held request is what is sent."""

import json
import re

import pytest

from outgate_sidecar.gate import held_requests
from tests.sidecar.http.test_approval_headers import ADDRESS, approve_request, require_approval

JSON = {"content-type": "application/json"}
FORM = {"content-type": "application/x-www-form-urlencoded"}
MCP = JSON | {"mcp-protocol-version": "2025-06-18"}


def build_call(request_id, metadata=None, **params):
    params = {"name": "refund", "arguments": {"order": "A-17", "amount": 40}, "_meta": metadata or {}} | params
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}


@pytest.mark.parametrize(
    ("headers", "held", "equivalent", "different"),
    [
        (JSON, b'{"a":1,"b":"x"}', b'{ "b": "\\u0078", "a": 1 }', b'{"a":true,"b":"x"}'),
        (JSON, b'{"a":[1,2]}', b'{"a": [1, 2]}', b'{"a":[2,1]}'),
        (JSON, b'{"id":1}', b'{"id": 1}', b'{"id":2}'),
        (JSON, b'{"a":1}', b' {"a":1}', b'{"a":2,"a":1}'),
        (FORM, b"a=1&b=x+y&a=2", b"b=x%20y&a=1&a=2", b"a=2&b=x+y&a=1"),
    ],
)
async def test_equivalent_body_uses_the_approval_and_the_held_bytes_are_sent(
    http_env, headers, held, equivalent, different
):
    require_approval(http_env)
    await http_env.client.post(http_env.url, content=held, headers=headers | {"idempotency-key": "held"})
    await approve_request(http_env)
    assert (await http_env.client.post(http_env.url, content=different, headers=headers)).status_code == 428
    headers = headers | {"idempotency-key": ADDRESS, "x-stainless-runtime": ADDRESS}
    assert (await http_env.client.post(http_env.url, content=equivalent, headers=headers)).status_code == 200
    (request,) = http_env.requests
    assert request.body == held and ADDRESS not in str(request.headers)


@pytest.mark.parametrize("size", [10, 5 * 2**20])
async def test_curl_form_with_a_new_boundary_uses_the_approval(http_env, tmp_path, size):
    require_approval(http_env)
    (file := tmp_path / "report.bin").write_bytes(b"x" * size)

    async def upload(recipient):
        options = "-so/dev/null", "-w%{http_code}", f"-Fto={recipient}", f"-Ffile=@{file}"
        return (await http_env.proxy.run_command("curl", *options, http_env.url))[1]

    assert await upload("carol") == b"428"
    card = await approve_request(http_env)
    assert card["headline"] == f'POST {http_env.url}/ (to="carol", file="file report.bin")'
    assert (await upload("mallory"), await upload("carol")) == (b"428", b"200")
    (request,) = http_env.requests
    assert request.headers["content-type"] == dict(card["details"])["header content-type"].strip()
    assert request.body.startswith(card["body"]["text"][:40].encode()) and b"x" * size in request.body


async def test_mcp_repeat_keeps_only_its_bounded_identifiers(http_env):
    require_approval(http_env, mcp={"tools": ["refund"]}, paths=["/"], methods=None, class_="write")

    async def call(message, session="second"):
        response = await http_env.client.post(http_env.url, json=message, headers=MCP | {"mcp-session-id": session})
        return next(iter(re.findall(r"approval (\w{20})", response.text)), None)

    approval_id = await call(build_call(1, {"turn": "held"}), "first")
    card = await approve_request(http_env)
    assert card["headline"] == f'refund on {http_env.authority} (order="A-17", amount=40)'
    for message in (
        build_call(ADDRESS),
        build_call(2, {"progressToken": ADDRESS}),
        build_call(2, {"baggage": "user=mallory"}),
        build_call(2, arguments={"order": "A-17", "amount": 41}),
        build_call(2, inputResponses={"confirm": {"action": "accept", "content": {"sure": True}}}),
    ):
        assert await call(message) not in (None, approval_id)
    assert await call(build_call(2), ADDRESS) not in (None, approval_id)
    assert await call(build_call(7, {"turn": ADDRESS, "progressToken": 7})) is None
    (request,) = http_env.requests
    assert json.loads(request.body) == build_call(7, {"turn": "held", "progressToken": 7})
    assert request.headers["mcp-session-id"] == "second"


async def test_approval_is_bound_to_the_bytes_when_no_more_bodies_can_be_saved(http_env, monkeypatch):
    monkeypatch.setattr(held_requests, "MAX_HELD_BYTES", 0)
    require_approval(http_env)
    await http_env.client.post(http_env.url, content=b'{"a":1}', headers=JSON)
    await approve_request(http_env)
    assert (await http_env.client.post(http_env.url, content=b'{"a": 1}', headers=JSON)).status_code == 428
    assert (await http_env.client.post(http_env.url, content=b'{"a":1}', headers=JSON)).status_code == 200
