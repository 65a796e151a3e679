"""What an action adds to its task or Job reaches the other pods before it can matter, and survives a restart."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web

from outgate.containment import vouched_values
from outgate.wire import task_state
from tests.review.shared_state.test_task_state import ISOLATED, read_ticket, start_pods
from tests.review.shared_state.test_tasks import build_task_header, get_refusal_reason, issue_token
from tests.support.prerequisites import wait_until

WRITTEN, UNWRITTEN = "8@example.test", "7@example.test"
SYNC_DELAY_SECONDS = 0.2


@pytest.fixture
def directory_team(team):
    async def serve_customer(request):
        return web.json_response({"email": f"{request.path[-1]}@example.test"})

    team.rules["customers"] = {"paths": ["/customers/*"], "vouches": ["$.email"], "vouchesAlways": True}
    team.rules["tickets"]["trusted"] = True
    team.upstream.routes |= {"/customers/7": serve_customer, "/customers/8": serve_customer}
    return team


async def list_vouched_addresses(pod, headers=None):
    vouched = []
    for address in (WRITTEN, UNWRITTEN):
        await pod.client.get(f"/customers/{address[0]}", headers=headers)
        if (await pod.client.post("/mail", json={"to": address}, headers=headers)).status_code == 200:
            vouched.append(address)
    return vouched


def delay_synchronization(pod, monkeypatch):
    send_request = pod.sidecar._task_link.send_request

    async def send_after_delay(request, reply_type):
        await asyncio.sleep(SYNC_DELAY_SECONDS if isinstance(request, task_state.TaskSync) else 0)
        return await send_request(request, reply_type)

    monkeypatch.setattr(pod.sidecar._task_link, "send_request", send_after_delay)


async def test_written_value_is_not_vouched_for_after_a_restart(directory_team):
    pod = await directory_team.start_pod("agent")
    await pod.client.post("/log", json={"email": WRITTEN})
    await pod.stop_without_closing_record()
    with (pod.directory / "sidecar/restrictions").open("ab") as file:
        file.write(b'\n[["written","trunc')
    await pod.start(
        {"http": [{"name": n, "hosts": [directory_team.url], **r} for n, r in directory_team.rules.items()]}
    )
    pod.client.base_url = directory_team.url
    assert await list_vouched_addresses(pod) == [UNWRITTEN]


@pytest.mark.parametrize(
    "options",
    [{"session": ISOLATED}, {"session": {"task": "required"}}, {"session": {}, "job": "batch"}],
    ids=["isolated task", "task", "job"],
)
async def test_written_value_reaches_other_pods_before_the_upstream(directory_team, monkeypatch, options):
    team, vouched = directory_team, []
    first, second = await start_pods(team, **options)
    headers = None if "job" in options else build_task_header(await issue_token(team.first_replica))
    await second.client.get("/customers/7", headers=headers)

    async def read_back(_):
        vouched.extend(await list_vouched_addresses(second, headers))
        return web.Response()

    team.upstream.routes["/log"] = read_back
    delay_synchronization(first, monkeypatch)
    assert (await first.client.post("/log", json={"email": WRITTEN}, headers=headers)).status_code == 200
    assert vouched == [UNWRITTEN]


async def test_one_task_cannot_use_the_capacity_for_written_values_of_another(directory_team, monkeypatch):
    monkeypatch.setattr(vouched_values, "MAX_SHARED_WRITTEN_VALUES", 100)
    pod = await directory_team.start_pod("server", session=ISOLATED)
    flooder, neighbour = [build_task_header(await issue_token(directory_team.first_replica)) for _ in range(2)]
    for start in range(0, 150, 10):
        await pod.client.post("/log", json=[f"word{index}" for index in range(start, start + 10)], headers=flooder)
    await pod.client.post("/log", json={"email": WRITTEN}, headers=neighbour)
    assert [await list_vouched_addresses(pod, headers) for headers in (flooder, neighbour)] == [[], [UNWRITTEN]]


@pytest.mark.parametrize("options", [{}, {"session": {}, "job": "batch"}], ids=["task", "job"])
async def test_label_that_a_response_reveals_reaches_other_pods_before_its_data(team, monkeypatch, options):
    """The result of an unknown MCP task gets the labels of every tool of its server."""
    tools = {"paths": ["/mcp"], "mcp": {"tools": ["lookup"]}, "class": "read", "trusted": True}
    team.rules["tools"] = tools | {"labels": ["sensitive"]}
    first, second = await start_pods(team, **options)
    headers = {} if options else build_task_header(await issue_token(team.first_replica))

    async def serve_events(_):
        event = 'data: {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "salary"}]}}\n\n'
        return web.Response(text=event, content_type="text/event-stream")

    team.upstream.routes["/mcp"] = serve_events
    assert (await second.client.post("/log", headers=headers)).status_code == 200
    delay_synchronization(first, monkeypatch)
    monkeypatch.setattr(first.sidecar._shared_state, "report_usage", lambda: None)
    assert "salary" in (await first.client.get("/mcp", headers=headers | {"Accept": "text/event-stream"})).text
    assert (await second.client.post("/log", headers=headers)).headers.get("Outgate-Reason") == "flow-denies"


async def test_label_of_a_write_to_a_store_during_a_read_reaches_other_pods_before_its_data(team, monkeypatch):
    first, second = await start_pods(team)
    reader, writer = [await issue_token(team.first_replica) for _ in range(2)]
    await get_refusal_reason(second, writer, "GET", "/customers/7")
    team.rules["remember"]["accepts"] = ["sensitive"]
    writing_pod = await team.start_pod("writer", session=ISOLATED)
    assert await get_refusal_reason(second, reader) is None

    async def serve_notes(request):
        if request.method == "GET":
            assert await get_refusal_reason(writing_pod, writer, path="/notes") is None
            await wait_until(lambda: first.sidecar._shared_state.get_store_labels("notes"))
        return web.Response(text="salary")

    team.upstream.routes["/notes"] = serve_notes
    delay_synchronization(first, monkeypatch)
    assert (await first.client.get("/notes", headers=build_task_header(reader))).text == "salary"
    assert await get_refusal_reason(second, reader) == "flow-denies"


async def test_first_action_of_a_task_takes_one_round_trip_and_a_refused_one_adds_no_label(team, monkeypatch):
    first, second = await start_pods(team)
    messages, send_message = [], first.sidecar.review.send_message
    monkeypatch.setattr(first.sidecar.review, "send_message", lambda sent: (messages.append(sent), send_message(sent)))
    token = await issue_token(team.first_replica)
    assert await get_refusal_reason(first, token, "GET", "/customers/7") is None
    assert sum(isinstance(message, task_state.TaskSync) for message in messages) == 1
    assert await get_refusal_reason(second, token) == "flow-denies"
    narrow_token = await issue_token(team.first_replica, rules=["tickets"])
    assert await get_refusal_reason(first, narrow_token, "GET", "/customers/7") == "outside-task"
    assert await read_ticket(second, narrow_token) is None


async def test_concurrent_streams_on_two_pods_cannot_exceed_a_shared_budget(team):
    received_sizes, all_started = Counter(), asyncio.Barrier(6)

    async def count_bytes(request):
        async for chunk in request.content.iter_any():
            received_sizes[request.query["index"]] += len(chunk)
        return web.Response()

    async def generate_chunks():
        yield b"x"
        await all_started.wait()
        for _ in range(10):
            yield bytes(10_000)
            await asyncio.sleep(0.005)

    team.upstream.routes["/log"] = count_bytes
    pods, token = await start_pods(team), await issue_token(team.first_replica, budget={"bytesOut": 250_000})
    await asyncio.gather(
        *(
            get_refusal_reason(pod, token, path=f"/log?index={index}", content=generate_chunks())
            for index, pod in enumerate(pods * 3)
        ),
        return_exceptions=True,
    )
    assert 100_000 < received_sizes.total() <= 250_000


async def test_stream_arrives_complete_and_returns_what_it_reserved_but_did_not_send(team):
    async def generate_chunks():
        for index in range(50):
            yield bytes([index]) * 2000
            await asyncio.sleep(0)

    pod, token = (
        await team.start_pod("server", session=ISOLATED),
        await issue_token(team.first_replica, budget={"bytesOut": 1_000_000}),
    )
    assert await get_refusal_reason(pod, token, content=generate_chunks()) is None
    assert team.upstream.requests[-1].body == b"".join([chunk async for chunk in generate_chunks()])
    assert await get_refusal_reason(pod, token, content=bytes(899_000)) is None
    assert await get_refusal_reason(pod, token, content=bytes(1000)) == "budget-spent"
