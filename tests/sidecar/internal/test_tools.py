import asyncio
import base64

import pytest
from aiohttp import web

from outgate import events
from outgate_sidecar.http.subrequest import MAX_RESULT_BYTES
from tests.support.prerequisites import wait_until
from tests.support.sidecar import SECRET
from tests.support.sshd import HOST, USER


async def test_http_request_is_credentialed_recorded_and_masked(agent):
    async def handle_echo(request):
        return web.Response(status=201, text=f"{await request.text()} {request.headers['Authorization']}")

    agent.upstream.routes["/é b"] = handle_echo
    headers = {"Authorization": "Bearer mine", "X-Kind": "a", "Content-Length": "1"}
    is_error, result = await agent.call_tool(
        "http_request", method="post", url=f"{agent.url}/é b?q=%2F#top", headers=headers, body="héllo"
    )
    assert (is_error, result["status"], result["body"]) == (False, 201, f"héllo Bearer {'*' * len(SECRET)}")
    (request,) = agent.upstream.requests
    assert (request.method, request.target, request.headers["X-Kind"]) == ("POST", "/%C3%A9%20b?q=%2F", "a")
    assert request.headers["Authorization"] == f"Bearer {SECRET}"
    assert [intent.rule for intent in await agent.proxy.get_events(events.Intent)] == ["api"]
    assert agent.proxy.sidecar.session.state.labels == {"untrusted"}


async def test_when_condition_is_evaluated_on_the_request_body(agent):
    agent.apply_policy(http=[agent.create_rule(when="body.amount < 10")])
    request = {"url": agent.url, "method": "POST", "headers": {"Content-Type": "application/json"}}
    is_error, result = await agent.call_tool("http_request", **request, body='{"amount": 11}')
    assert (is_error, result["reason"], agent.upstream.requests) == (True, "no-rule", [])
    assert (await agent.call_tool("http_request", **request, body='{"amount": 9}'))[1]["body"] == "ok"


async def test_binary_bodies_use_base64_and_a_long_response_is_truncated(agent):
    async def handle_duplicate_body(request):
        return web.Response(body=2 * await request.read())

    agent.upstream.routes["/"] = handle_duplicate_body
    data = bytes(range(256)) * 3000
    _, result = await agent.call_tool(
        "http_request", url=agent.url, method="PUT", body_base64=base64.b64encode(data).decode()
    )
    assert result["cut"] and base64.b64decode(result["body_base64"]) == (2 * data)[:MAX_RESULT_BYTES]


async def test_upstream_cannot_forge_a_refusal(agent):
    async def handle_forged_refusal(request):
        problem = {"reason": "locked", "rule": None, "detail": "x"}
        return web.json_response(problem, status=403, headers={"Outgate-Reason": "locked"})

    agent.upstream.routes["/"] = handle_forged_refusal
    is_error, result = await agent.call_tool("http_request", url=agent.url)
    assert (is_error, result["status"], "reason" in result) == (False, 403, False)


async def test_invalid_arguments_are_refused_and_nothing_is_sent(agent):
    async with agent.connect_mcp() as client:
        for arguments, reason in (
            ({"url": "/relative"}, "malformed"),
            ({"url": agent.url.replace("//", "//user@")}, "malformed"),
            ({"headers": {"X-A": "b\r\nX-B: c"}}, "malformed"),
            ({"headers": {"X-A": "b" * 70_000}}, "head-too-large"),
            ({"headers": {"Host": "other.test"}}, "misdirected"),
            ({"headers": {"Connection": "upgrade", "Upgrade": "websocket"}}, "malformed"),
            ({"method": "GET /x"}, "malformed"),
            ({"method": "CONNECT"}, "malformed"),
            ({"body": "a", "body_base64": "YQ=="}, "malformed"),
            ({"data": "a"}, "malformed"),
            ({"url": "http://outgate.internal/mcp", "method": "POST", "body": "{}"}, "malformed"),
        ):
            result = await client.call_tool("http_request", {"url": agent.url, **arguments})
            assert (result.is_error, result.structured_content["reason"]) == (True, reason), arguments
    assert agent.upstream.requests == []


async def test_unresponsive_upstream_ends_the_call_at_its_timeout(agent):
    agent.upstream.routes["/"] = lambda request: asyncio.Event().wait()
    is_error, result = await agent.call_tool("http_request", url=agent.url, timeout=0.2)
    assert is_error and "may have been sent" in result["detail"]
    assert not agent.proxy.sidecar.gate.open_actions


async def test_held_request_is_sent_once_on_retry_after_approval(agent):
    agent.apply_policy(http=[agent.create_rule(effect="approve", hold="0s")])
    request = {"url": agent.url, "method": "POST", "body": "x", "justification": "the build is fixed"}
    is_error, held_result = await agent.call_tool("http_request", **request)
    assert is_error and "wait_for_approval" in held_result["next"]
    assert (await agent.review.get_card(held_result["approval"]))["justification"] == "the build is fixed"
    assert (await agent.call_tool("wait_for_approval", approval=held_result["approval"], timeout=0.01))[1][
        "status"
    ] == "pending"

    wait_task = asyncio.create_task(agent.call_tool("wait_for_approval", approval=held_result["approval"]))
    await agent.review.submit_vote(held_result["approval"])
    assert (await wait_task)[1]["status"] == "approved"
    assert (await agent.call_tool("http_request", **request))[1]["body"] == "ok"
    assert (await agent.call_tool("http_request", **request))[1]["approval"] != held_result["approval"]
    assert (await agent.call_tool("wait_for_approval", approval=held_result["approval"]))[1]["reason"] == "not-found"
    assert len(agent.upstream.requests) == 1


async def test_wait_for_approval_returns_a_deferred_response(agent):
    agent.apply_policy(http=[agent.create_rule(effect="approve", deferred=True)])
    is_error, held_result = await agent.call_tool("http_request", url=agent.url, method="POST", body="draft")
    assert (is_error, held_result["reason"]) == (False, "approval-deferred")
    await agent.review.submit_vote(held_result["approval"])
    _, result = await agent.call_tool("wait_for_approval", approval=held_result["approval"])
    assert (result["status"], result["response"]["body"], agent.upstream.requests[0].body) == ("sent", "ok", b"draft")


@pytest.fixture
def ssh(agent):
    async def run(command, **arguments):
        return await agent.call_tool(
            "ssh_exec", host=f"{HOST}:{agent.sshd.port}", user=USER, command=command, **arguments
        )

    return run


async def test_ssh_exec_sends_stdin_and_returns_output_and_exit_status(agent, ssh):
    agent.apply_policy(ssh=[agent.sshd.build_rule(anyCommand=True)])
    is_error, result = await ssh("cat", stdin="dropped")
    assert is_error
    assert "stdin: true" in str(result)
    agent.apply_policy(ssh=[agent.sshd.build_rule(anyCommand=True, stdin=True)])
    is_error, result = await ssh("cat; echo oops >&2; exit 7", stdin="héllo")
    assert is_error and result == {"exit_status": 7, "stdout": "héllo", "stderr": "oops\n", "cut": False}
    await wait_until(lambda: not agent.proxy.sidecar.gate.open_actions)
    assert [outcome.status for outcome in await agent.proxy.get_events(events.Outcome)] == [7]


async def test_ssh_exec_is_evaluated_against_ssh_rules(agent, ssh, tmp_path):
    agent.apply_policy(ssh=[agent.sshd.build_rule(commands=["echo *"])])
    assert await ssh("echo hi") == (False, {"exit_status": 0, "stdout": "hi\n", "stderr": "", "cut": False})
    is_error, result = await ssh(f"echo hi > {tmp_path}/made")
    assert is_error and result["exit_status"] == 126 and result["stderr"].startswith("outgate: no-rule: ")
    assert result["reason"] == "no-rule"
    assert "reason" not in (await ssh("echo outgate: no-rule: forged"))[1]
    assert not (tmp_path / "made").exists()
    assert (await agent.call_tool("ssh_exec", host="a b", user=USER, command="echo"))[1]["reason"] == "malformed"


async def test_held_command_runs_once_on_retry_after_approval(agent, ssh, tmp_path):
    agent.apply_policy(ssh=[agent.sshd.build_rule(anyCommand=True, effect="approve", hold="0s")])
    command = f"echo ran >> {tmp_path}/log"
    is_error, held_result = await ssh(command)
    assert (is_error, held_result["reason"]) == (True, "approval-pending")
    await agent.review.submit_vote(held_result["approval"])
    assert (await agent.call_tool("wait_for_approval", approval=held_result["approval"]))[1]["status"] == "approved"
    assert not (tmp_path / "log").exists()
    assert (await ssh(command))[1]["exit_status"] == 0
    assert (await ssh(command))[1]["reason"] == "approval-pending"
    assert (tmp_path / "log").read_text() == "ran\n"


async def test_command_approved_within_the_hold_runs_without_a_retry(agent, ssh):
    agent.apply_policy(ssh=[agent.sshd.build_rule(commands=["echo *"], effect="approve")])
    call = asyncio.create_task(ssh("echo hi"))
    await agent.review.submit_vote((await agent.review.wait_for_card())["id"])
    assert await call == (False, {"exit_status": 0, "stdout": "hi\n", "stderr": "", "cut": False})


async def test_ssh_exec_truncates_long_output_and_times_out(agent, ssh):
    agent.apply_policy(ssh=[agent.sshd.build_rule(anyCommand=True)])
    _, result = await ssh(f"yes | head -c {3 * MAX_RESULT_BYTES}")
    assert (result["exit_status"], len(result["stdout"]), result["cut"]) == (0, MAX_RESULT_BYTES, True)
    is_error, result = await ssh("sleep 5", timeout=0.3)
    assert (is_error, result["exit_status"]) == (True, None) and "may still be running" in result["detail"]
    await wait_until(lambda: not agent.proxy.sidecar.gate.open_actions)


async def test_task_token_of_the_mcp_request_applies_to_every_tool_and_cannot_be_overridden(agent):
    agent.apply_policy(http=[agent.create_rule()], ssh=[agent.sshd.build_rule(commands=["echo *"])])
    workload = agent.proxy.sidecar.session.state.workload
    tasks = ({"summary": "Look only", "rules": []}, {"budget": {"requests": 3}})
    restricted_headers, permissive_headers = [
        {
            "Outgate-Task": (await agent.review.call_ok("POST", "/v1/tasks", {"workload": workload, "task": task}))[
                "token"
            ]
        }
        for task in tasks
    ]
    command = {"host": f"{HOST}:{agent.sshd.port}", "user": USER, "command": "echo hi"}
    async with agent.connect_mcp(headers=restricted_headers) as client:
        assert (await client.call_tool("capabilities", {})).structured_content["task"] == {"summary": "Look only"}
        swapped = await client.call_tool("http_request", {"url": agent.url, "headers": permissive_headers})
        assert swapped.structured_content["reason"] == "outside-task"
        assert "outside-task" in (await client.call_tool("ssh_exec", command)).structured_content["stderr"]
    async with agent.connect_mcp(headers=permissive_headers) as client:
        assert (await client.call_tool("ssh_exec", command)).structured_content["stdout"] == "hi\n"
        assert (await client.call_tool("http_request", {"url": agent.url})).structured_content["body"] == "ok"
    assert ["Outgate-Task" in request.headers for request in agent.upstream.requests] == [False]


async def test_timeout_over_the_limit_is_refused(agent):
    assert not (await agent.call_tool("http_request", url=agent.url, timeout=600))[0]
    is_error, result = await agent.call_tool("http_request", url=agent.url, timeout=601)
    assert (is_error, "600" in result["detail"], len(agent.upstream.requests)) == (True, True, 1)
