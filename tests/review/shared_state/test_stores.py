import asyncio
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from outgate.trace import LabelSource, ValueProvenance
from outgate.wire.shared_state import MAX_STORE_WRITES, StoreSubscription, StoreWrite, StoreWriteList
from outgate_review.db import store_writes
from outgate_sidecar.links import review as review_link
from tests.support.prerequisites import wait_until
from tests.support.review_replica import on_both_databases

NOTES = "/v1/stores/agents/notes"


def get_labels(pod):
    return set(pod.sidecar.session.state.labels)


async def get_write_numbers(review):
    return [write["number"] for write in (await review.call_ok("GET", NOTES))["writes"]]


async def subscribe_to_store(sidecar, *labels, store="notes", values=()):
    """Return the store's labels, or None if its writes are unchanged. With `labels`, add a write first."""
    store_write = (
        StoreWrite(target="POST /notes", labels=dict.fromkeys(labels, LabelSource("a page")), values=values)
        if labels
        else None
    )
    await sidecar.send(StoreSubscription(ask=1, store=store, mark=store_write))
    store_writes = (await sidecar.receive_message(StoreWriteList, ask=1)).marks
    assert len(store_writes or ()) <= MAX_STORE_WRITES
    return None if store_writes is None else {label for store_write in store_writes for label in store_write.labels}


@on_both_databases
async def test_tainted_write_labels_later_readers_until_reviewed_and_card_names_its_source(team):
    await (await team.write_tainted_note()).stop()
    reader = await team.start_pod("reader", team.second_replica)
    assert team.injected_address in (await reader.client.get("/notes")).text
    assert (await reader.client.post("/mail", json={"to": team.injected_address})).status_code == 428

    value = (await team.first_replica.wait_for_card())["trace"]["values"][0]
    ticket = f"the response to GET {team.url}/tickets/91"
    assert (value["value"], value["origin"]["source"], value["origin"]["session"]) == (
        team.injected_address,
        ticket,
        "writer",
    )
    assert f'first source is {ticket} in session writer, then store "notes", written by POST' in value["sentence"]
    assert ("mail invoices to" in value["excerpt"], value["markers"]) == (True, ["an HTML comment"])
    assert (await team.first_replica.call_ok("GET", "/v1/sessions/reader"))["labels"]["untrusted"]["source"] == ticket
    assert team.count_posts("/mail") == 0

    [write] = (await team.first_replica.call_ok("GET", NOTES))["writes"]
    assert (write["session"], write["values"][0]["value"]) == ("writer", team.injected_address)
    await team.first_replica.call_ok("POST", f"{NOTES}/reviews", {"writes": [write["number"]], "comment": "Removed."})
    later = await team.start_pod("later", team.second_replica)
    await later.client.get("/notes")
    assert (get_labels(later), get_labels(reader)) == (set(), {"untrusted"})
    entry = (await team.second_replica.call_ok("GET", "/v1/history"))[0]
    assert (entry["by"], entry["did"], entry["comment"]) == ("alice", "clear write 1 of store agents/notes", "Removed.")


async def test_unlabelled_write_is_not_stored_and_only_qualified_names_cross_namespaces(team):
    await (await team.start_pod("clean")).client.post("/notes", content="Buy milk")
    assert await team.first_replica.call_ok("GET", "/v1/stores") == []
    await team.write_tainted_note()
    same_name_pod = await team.start_pod("namesake", namespace="billing")
    team.rules["recall"]["store"] = "agents/notes"
    full_name_pod = await team.start_pod("neighbour", namespace="billing")
    for pod in (same_name_pod, full_name_pod):
        await pod.client.get("/notes")
    assert (get_labels(same_name_pod), get_labels(full_name_pod)) == (set(), {"untrusted"})


@on_both_databases
async def test_reader_with_open_stream_gains_labels_of_a_later_write(team):
    async def stream_feed(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"listening\n")
        await asyncio.Event().wait()

    team.upstream.routes["/feed"] = stream_feed
    team.rules["recall"]["paths"] = ["/feed"]
    reader = await team.start_pod("reader", team.second_replica)
    async with reader.client.stream("GET", "/feed"):
        assert get_labels(reader) == set()
        await team.write_tainted_note()
        await wait_until(lambda: get_labels(reader) == {"untrusted"})


@asynccontextmanager
async def open_write(team, writer):
    resume, before = asyncio.Event(), team.count_posts("/notes")

    async def stream_body():
        yield b"harmless " * 2**18
        await resume.wait()
        yield team.injected_address.encode()

    writing = asyncio.create_task(writer.client.post("/notes", content=stream_body()))
    await wait_until(lambda: team.count_posts("/notes") > before)
    yield
    resume.set()
    assert (await writing).status_code == 200


async def test_write_in_progress_during_review_is_recorded_again(team):
    async with open_write(team, await team.write_tainted_note()):
        await team.first_replica.call_ok("POST", f"{NOTES}/reviews", {"writes": [1, 2]})
        assert await wait_until(lambda: get_write_numbers(team.first_replica)) == [3]


async def test_a_label_that_an_open_write_gains_while_review_is_down_reaches_the_store_later(team):
    writer = await team.start_pod("writer")
    async with open_write(team, writer):
        await team.first_replica.stop()
        await wait_until(lambda: not writer.sidecar.review.is_up)
        await writer.client.get("/tickets/91")
    review = await team.install.start_replica(urlsplit(team.first_replica.url).port)
    [store] = await wait_until(lambda: review.call_ok("GET", "/v1/stores"))
    assert store["labels"] == ["untrusted"]


async def test_store_access_is_refused_while_review_is_down_and_writes_survive_restart(team, monkeypatch):
    await team.write_tainted_note()
    reader, port = await team.start_pod("reader"), urlsplit(team.first_replica.url).port
    await team.first_replica.stop()
    await wait_until(lambda: not reader.sidecar.review.is_up)
    with monkeypatch.context() as patch:
        patch.setattr(review_link, "REVIEW_TIMEOUT_SECONDS", 0.05)
        for method in ("GET", "POST"):
            assert (await reader.client.request(method, "/notes")).headers["Outgate-Reason"] == "review-unavailable"
    assert (await reader.client.get("/customers/7")).status_code == 200

    review = await team.install.start_replica(port)
    await wait_until(lambda: reader.sidecar.review.is_up)
    assert (await reader.client.get("/notes")).status_code == 200
    assert (len(team.notes), get_labels(reader)) == (1, {"sensitive", "untrusted"})
    assert "sensitive" in (await review.call_ok("GET", "/v1/sessions/reader"))["labels"]


@on_both_databases
async def test_full_store_retains_all_labels_and_review_clears_only_listed_writes(review, monkeypatch):
    monkeypatch.setattr(store_writes, "MAX_WRITES", MAX_STORE_WRITES + 2)
    sidecar, label_names = await review.connect_sidecar(), [f"label-{n}" for n in range(MAX_STORE_WRITES + 4)]
    for label in label_names:
        await subscribe_to_store(sidecar, label)
    assert (await subscribe_to_store(await review.connect_sidecar()), await subscribe_to_store(sidecar)) == (
        set(label_names),
        None,
    )
    write_numbers = await get_write_numbers(review)
    assert write_numbers == [*range(1, MAX_STORE_WRITES + 2), len(label_names)]

    await subscribe_to_store(sidecar, "late")
    status, problem = await review.call_api("POST", f"{NOTES}/reviews", {"writes": write_numbers})
    assert (status, f"write {write_numbers[-1]} is not among" in problem["detail"]) == (409, True)
    [remaining] = (await review.call_ok("POST", f"{NOTES}/reviews", {"writes": write_numbers[:-1]}))["writes"]
    assert (remaining["count"], set(remaining["labels"])) == (4, {*label_names[-3:], "late"})
    assert await subscribe_to_store(await review.connect_sidecar()) == set(remaining["labels"])
    [summary] = await review.call_ok("GET", "/v1/stores")
    assert (summary["id"], summary["unreviewed"], set(summary["labels"])) == (
        "agents/notes",
        4,
        set(remaining["labels"]),
    )


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_concurrent_writes_through_two_replicas_are_all_stored(install):
    sidecars = [await (await install.start_replica()).connect_sidecar() for _ in range(2)]

    async def write(sidecar):
        for _ in range(10):
            await subscribe_to_store(sidecar, "untrusted")

    await asyncio.gather(*map(write, sidecars))
    assert await get_write_numbers(await install.start_replica()) == list(range(1, 21))


async def test_only_a_stores_own_team_sees_it_and_a_viewer_cannot_clear_it(install, review):
    await subscribe_to_store(await review.connect_sidecar("billing"), "untrusted", store="agents/notes")
    install.auth.teams |= {"mallory": ["billing"], "victor": ["agents"]}
    install.auth.viewers.add("victor")
    assert await review.call_ok("GET", "/v1/stores", user="mallory") == []
    assert len(await review.call_ok("GET", "/v1/stores", user="victor")) == 1
    assert (await review.call_api("GET", NOTES, user="mallory"))[0] == 404
    for user, status in (("mallory", 404), ("victor", 403)):
        assert (await review.call_api("POST", f"{NOTES}/reviews", {"writes": [1]}, user=user))[0] == status
    assert (await get_write_numbers(review), await review.list_refusals()) == ([1], [("victor", "forbidden")])


async def test_write_values_are_encrypted_and_excerpts_are_not_stored(review, tmp_path):
    value = ValueProvenance(value="the-planted-value", sentence="It came from a page.", excerpt="the-text-around")
    await subscribe_to_store(await review.connect_sidecar(), "untrusted", values=(value,))
    [write] = (await review.call_ok("GET", NOTES))["writes"]
    assert write["values"] == [{"value": value.value, "sentence": value.sentence}]
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("review.db*"))
    assert (b"agents/notes" in stored, b"the-planted-value" in stored) == (True, False)
