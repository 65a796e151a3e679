"""Size, count and time limits on review's input and output."""

import asyncio
import re
from contextlib import suppress

import aiohttp
import asyncpg
import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from outgate.card import MAX_CARD_BODY_BYTES
from outgate.records.keys import encode_public_pem
from outgate.records.search import MAX_RESULTS
from outgate.task import Task
from outgate.trace import LabelSource, Trace, ValueProvenance
from outgate.wire import MAX_MESSAGE_BYTES
from outgate.wire import review as wire
from outgate_review.approvals import sanitization
from outgate_review.audit import chain_writer
from outgate_review.db import chains, history, postgres
from outgate_review.page.cards import MAX_DISPLAYED_BODY_BYTES
from outgate_review.schemas import PAGE_SIZE, User
from outgate_review.sidecars import registration
from tests.support.prerequisites import wait_until
from tests.support.records import make_read_intent
from tests.support.review_sidecar import LinkClosedError, make_card


async def test_message_over_the_limit_closes_the_link(review):
    sidecar = await review.connect_sidecar()
    await sidecar.socket.send_bytes(msgspec.json.encode(wire.HoldRequest(make_card())).ljust(MAX_MESSAGE_BYTES - 1))
    await sidecar.receive_message(wire.HoldAck)
    with suppress(ConnectionError):
        await sidecar.socket.send_bytes(msgspec.json.encode(wire.HoldRequest(make_card())).ljust(MAX_MESSAGE_BYTES + 1))
    with pytest.raises(LinkClosedError):
        await sidecar.receive_message(wire.HoldAck)
    assert len(await review.list_pending()) == 1


async def test_hello_over_the_limit_closes_the_link(review):
    await review.connect_sidecar(task=Task(params={"a": "x" * (registration.MAX_HELLO_BYTES - 1000)}))
    with pytest.raises(LinkClosedError, match="Hello is over"):
        await review.connect_sidecar(task=Task(params={"a": "x" * registration.MAX_HELLO_BYTES}))


async def test_send_queue_overflow_closes_the_link(review, monkeypatch):
    sidecar = await review.connect_sidecar()
    ids = [await sidecar.submit_card(make_card()) for _ in range(8)]
    monkeypatch.setattr("outgate_review.sidecars.connection._MAX_QUEUED_MESSAGES", 4)
    await review.submit_vote(ids[0], "stop")
    with pytest.raises(LinkClosedError, match="reads too slowly"):
        await sidecar.receive_message(wire.RecordsAck)


async def test_queue_timeout_closes_new_session_link_and_reconnect_succeeds(review, monkeypatch):
    monkeypatch.setattr("outgate_review.db.database.QUEUE_TIMEOUT_SECONDS", 0.15)
    release, lock_ledger = asyncio.Event(), chains.lock_ledger

    async def lock_ledger_when_released(tx):
        await release.wait()
        return await lock_ledger(tx)

    monkeypatch.setattr(chains, "lock_ledger", lock_ledger_when_released)
    connections = {asyncio.create_task(review.connect_sidecar(pod=f"pod-{n}")): f"pod-{n}" for n in range(8)}
    completed, _ = await asyncio.wait(connections, timeout=20, return_when=asyncio.FIRST_COMPLETED)
    release.set()
    await asyncio.gather(*connections, return_exceptions=True)
    assert {type(text.exception()) for text in completed} == {LinkClosedError}
    assert await (await review.connect_sidecar(pod=connections[completed.pop()])).record_events(make_read_intent()) == 1


async def test_chain_count_per_session_is_limited(review, monkeypatch):
    monkeypatch.setattr(chain_writer, "MAX_CHAINS", 2)
    monkeypatch.setattr(Ed25519PrivateKey, "from_private_bytes", lambda _: Ed25519PrivateKey.generate())
    for _ in range(2):
        await review.connect_sidecar(pod="one")
    with pytest.raises(LinkClosedError, match="started over 2 times"):
        await review.connect_sidecar(pod="one")


async def test_review_starts_with_seven_auditors_and_not_with_eight(install):
    keys = [encode_public_pem(X25519PrivateKey.generate().public_key()).decode() for _ in range(8)]
    await (await (await install.start_replica(audit={"auditors": keys[:7]})).connect_sidecar()).record_events(
        make_read_intent()
    )
    with pytest.raises(msgspec.ValidationError, match="7 keys at most"):
        await install.start_replica(audit={"auditors": keys})


async def test_search_result_count_is_limited(review):
    await (await review.connect_sidecar()).record_events(*[make_read_intent()] * (MAX_RESULTS + 1))
    assert len((await review.call_ok("GET", f"/v1/records?rule=read&limit={MAX_RESULTS}"))["entries"]) == MAX_RESULTS
    assert (await review.call_api("GET", f"/v1/records?rule=read&limit={MAX_RESULTS + 1}"))[0] == 400


async def test_list_page_size_is_limited(review):
    sidecar = await review.connect_sidecar()
    for _ in range(PAGE_SIZE + 1):
        await sidecar.submit_card(make_card())
    assert len(await review.call_ok("GET", "/v1/approvals")) == PAGE_SIZE
    assert (await review.call_api("GET", f"/v1/approvals?limit={PAGE_SIZE + 1}"))[0] == 400


@pytest.mark.parametrize(("size", "status"), [(60_000, 200), (2**16 + 1, 400)])
async def test_header_over_the_limit_is_refused(review, size, status):
    async with aiohttp.request("GET", f"{review.url}/v1/openapi.json", headers={"A": "x" * size}) as response:
        assert response.status == status


async def test_trace_is_truncated_to_card_limits(review):
    long, many = (
        "x" * (sanitization.MAX_TEXT_LENGTH + 1),
        [f"n{number}" for number in range(sanitization.MAX_NAMES + 1)],
    )
    values = (ValueProvenance(value=long, sentence=long, excerpt=long),) * (sanitization.MAX_VALUES + 1)
    trace = Trace(labels=dict.fromkeys(many, LabelSource("a page")), values=values, signals=tuple(many))
    stored_trace = (await review.get_card(await (await review.connect_sidecar()).submit_card(make_card(trace=trace))))[
        "trace"
    ]
    assert [len(stored_trace[field]) for field in ("values", "labels", "signals")] == [8, 64, 64]
    assert {len(text) for value in stored_trace["values"] for text in value.values()} == {sanitization.MAX_TEXT_LENGTH}


async def test_page_shows_prefix_of_large_body_and_offers_stored_body_as_file(install, tmp_path):
    (tmp_path / "secret").write_text("unused")
    oidc = {"issuer": "http://127.0.0.1:1", "clientId": "a", "clientSecretFile": str(tmp_path / "secret")}
    review = await install.start_replica(url="http://127.0.0.1", oidc=oidc)
    async with review.database.write() as tx:
        await history.insert_login(tx, "cookie", User(name="alice"), 600)
    id = await (await review.connect_sidecar()).submit_card(
        make_card(body=b"Q" * MAX_CARD_BODY_BYTES, body_size=MAX_CARD_BODY_BYTES + 1)
    )
    async with aiohttp.ClientSession(review.url, headers={"Cookie": "outgate=cookie"}) as http:
        paths = (f"/approvals/{id}{suffix}" for suffix in ("", "/body", "/body?file"))
        card_page, page, file = [await (await http.get(path, allow_redirects=False)).text() for path in paths]
    assert [sum(map(len, re.findall("Q{100,}", text))) for text in (card_page, page, file)] == [
        2**14,
        MAX_DISPLAYED_BODY_BYTES,
        MAX_CARD_BODY_BYTES,
    ]
    assert all("nobody can see past the first 4,194,304" in text for text in (card_page, page))


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_transaction_timeout_returns_503(install, review, monkeypatch):
    blocker = await asyncpg.connect(install.database)
    await blocker.execute("BEGIN; LOCK TABLE history")
    with monkeypatch.context() as patch:
        patch.setattr(postgres, "TIMEOUT_SECONDS", 0.3)
        assert (await asyncio.wait_for(review.call_api("GET", "/v1/history"), 20))[0] == 503
    await blocker.close()

    async def has_recovered():
        return (await review.call_api("GET", "/v1/history"))[0] == 200

    await wait_until(has_recovered)
