import io

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from outgate import events
from outgate.reasons import Reason
from outgate.records.entries import unseal_export
from outgate.records.export_format import TrustedKeys
from outgate.records.frames import RECORDS_PER_BLOCK, Position
from outgate.records.keys import encode_public_pem, parse_review_keys
from outgate.records.verifier import VerificationErrorKind, Verifier
from outgate.wire import review as wire
from outgate_review.audit import search_index
from outgate_review.keys import RootKey, generate_key
from tests.support.records import export_and_verify, make_read_intent, verify_export
from tests.support.review_replica import IMAGE, on_both_databases
from tests.support.review_sidecar import FakeSidecar, make_card


async def search_records(review, query, **identity):
    entries = (await review.call_ok("GET", f"/v1/records?{query}", **identity))["entries"]
    return [(entry["session"], entry["seq"]) for entry in entries]


async def get_timeline(review, session, query=""):
    return (await review.call_ok("GET", f"/v1/sessions/{session}/timeline?{query}"))["entries"]


async def test_timeline_is_filtered_by_journal(review):
    sidecar = await review.connect_sidecar(pod="one")
    await sidecar.record_events(
        make_read_intent(), events.Restricted(False, True), events.Outcome(1, 200, 0, 12), events.Closed()
    )
    started, *rest = await get_timeline(review, "one", "journal=sessions")
    assert (started["event"]["policy"], started["event"]["images"]) == ("ci-fixer", [IMAGE])
    assert [entry["event"]["event"] for entry in rest] == ["restricted", "closed"]
    [action] = await get_timeline(review, "one", "journal=activity")
    assert (action["event"]["rule"], action["outcome"]["status"], action["outcome"]["received"]) == ("read", 200, 12)


@on_both_databases
async def test_a_long_session_is_read_a_block_at_a_time(review):
    sidecar = await review.connect_sidecar(pod="one")
    for _ in range(3):
        await sidecar.record_events(*[make_read_intent()] * 700)
    blocks = [await get_timeline(review, "one", f"journal=activity&block={number}") for number in range(3)]
    assert [entry["seq"] for block in blocks for entry in block] == list(range(1, 2101))
    assert len(blocks[1]) == RECORDS_PER_BLOCK


@on_both_databases
async def test_search_finds_by_word_and_field_newest_first_and_sees_the_latest_records(review, monkeypatch):
    monkeypatch.setattr(search_index, "_BLOCKS_PER_QUERY", 2)
    one, two = await review.connect_sidecar(pod="one"), await review.connect_sidecar("other", pod="two")
    await one.record_events(
        make_read_intent("/Tickets/91", credential="crm"), *[make_read_intent()] * 2100, make_read_intent('/a"é')
    )
    await two.record_events(events.Refused("POST https://evil.test/tickets", Reason.NO_RULE, "No rule matches."))
    assert await search_records(review, "text=tickets") == [("two", 1), ("one", 1)]
    await one.record_events(make_read_intent("/tickets/92", "support"))
    for query, expected in {
        "text=TICKETS": [("one", 2103), ("two", 1), ("one", 1)],
        "text=tickets&limit=2": [("one", 2103), ("two", 1)],
        "text=tickets+evil": [("two", 1)],
        "text=a%22%C3%A9": [("one", 2102)],
        "text=target": [],
        "decision=refused": [("two", 1)],
        "decision=refused&rule=read": [],
        "credential=crm&class=read": [("one", 1)],
        "rule=support": [("one", 2103)],
        "text=tickets&namespace=other": [("two", 1)],
        "text=tickets&session=one": [("one", 2103), ("one", 1)],
        "text=9f2c41d07be3&journal=sessions": [("two", 0), ("one", 0)],
    }.items():
        assert await search_records(review, query) == expected, query
    [refusal] = (await review.call_ok("GET", "/v1/records?decision=refused"))["entries"]
    assert await search_records(review, f"text=tickets&since={refusal['time']}") == [("one", 2103), ("two", 1)]
    assert await search_records(review, f"text=tickets&until={refusal['time']}") == [("one", 1)]


async def test_search_reports_index_lag(review, monkeypatch):
    monkeypatch.setattr(search_index, "MAX_SESSIONS_INDEXED_PER_SEARCH", 1)
    for _ in range(2):
        await (await review.connect_sidecar()).record_events(make_read_intent())
    assert [(await review.call_ok("GET", "/v1/records"))["behind"] for _ in range(2)] == [True, False]


async def test_reading_records_requires_permission_in_their_namespace(install, review):
    for team in ("red", "blue"):
        await (await review.connect_sidecar(team, pod=team)).record_events(make_read_intent())
    install.auth.teams |= {"rita": ["red"], "nobody": []}
    assert await search_records(review, "rule=read", user="rita") == [("red", 1)]
    assert b'"blue"' not in await review.fetch_export("namespace=red", user="rita")
    for path, user, status in (
        ("sessions/blue/timeline", "rita", 404),
        ("records?session=blue", "rita", 404),
        ("records?namespace=blue", "rita", 403),
        ("export?session=blue", "rita", 404),
        ("export", "rita", 403),
        ("export?cursor=made-up", "rita", 400),
        ("records", "nobody", 403),
    ):
        assert (await review.call_api("GET", f"/v1/{path}", user=user))[0] == status, path

    async def allow_all_except_records(user, permission, namespace):
        return permission.value[1] != "records"

    install.auth.has_permission = allow_all_except_records
    for path in ("sessions/red/timeline", "records", "records?session=red", "export?session=red"):
        assert (await review.call_api("GET", f"/v1/{path}"))[0] == 403, path


async def test_auditor_key_hides_records_from_review_and_can_be_rotated(install):
    old, new = X25519PrivateKey.generate(), X25519PrivateKey.generate()
    for auditor, path in ((old, "/first"), (new, "/second")):
        review = await install.start_replica(audit={"auditors": [encode_public_pem(auditor.public_key()).decode()]})
        sidecar = await review.connect_sidecar(pod="one")
        await sidecar.record_events(make_read_intent(path), make_read_intent(path))
    await review.submit_vote(id := await sidecar.submit_card(make_card()))
    await sidecar.record_events(events.Intent("POST https://api.example.test/third", "comment", None, approval=id))
    assert (await review.get_card(id))["fate"]["state"] == "sent"
    assert [entry["event"] for entry in (await get_timeline(review, "one"))[1:]] == [
        {"event": "sealed", "records": 4},
        {"event": "intent", "approval": id, "sealed": True},
    ]
    assert await search_records(review, "text=first") == []
    export, trusted = (
        await review.fetch_export(),
        TrustedKeys(parse_review_keys(await review.call_ok("GET", "/v1/audit-key"))),
    )
    for keys, paths in (([old], {"first"}), ([new], {"second", "third"}), ([old, new], {"first", "second", "third"})):
        entries = unseal_export(Verifier(io.BytesIO(export), trusted).iterate_records(), keys)
        assert {entry.event["target"].rpartition("/")[2] for entry in entries if "target" in entry.event} == paths


async def test_root_key_rotates_during_a_session(install, tmp_path):
    (tmp_path / "old").write_text(generate_key())
    install.keys = RootKey((tmp_path / "old").read_text())
    review = await install.start_replica()
    await (await review.connect_sidecar(pod="one")).record_events(make_read_intent("/first"))
    old_pem = await review.call_ok("GET", "/v1/audit-key")
    assert await search_records(review, "text=first") == [("one", 1)]
    id = await (await review.connect_sidecar(pod="one")).submit_card(held := make_card())
    await review.stop()
    install.keys = RootKey(generate_key())
    review = await install.start_replica(audit={"otherKeyFiles": [str(tmp_path / "old")]})
    assert await search_records(review, "text=first") == [("one", 1)]
    assert (await review.get_card(id))["target"] == held.target
    for pod in ("one", "two"):
        sidecar = await review.connect_sidecar(pod=pod)
        await sidecar.record_events(make_read_intent("/second"), events.Closed())
    assert await search_records(review, "rule=read") == [("two", 1), ("one", 2), ("one", 1)]
    report = await export_and_verify(review)
    assert (report.chains, report.unclosed) == (2, 0)
    assert verify_export(await review.fetch_export(), old_pem).kind is VerificationErrorKind.WRONG_KEY


async def test_malformed_records_leave_earlier_records_readable(review, monkeypatch):
    sidecar = await review.connect_sidecar(pod="one")
    await sidecar.record_events(make_read_intent("/honest"))
    start, deep = Position(1, sidecar.sealer.hash), [b'{"a":%s%s}' % (b"[" * n, b"]" * n) for n in (40, 980, 5000)]
    texts = [b'{"event":"started","policy":"other"}', b"[]", b"\xff", *deep]
    await sidecar.send(
        sidecar.sign_frames(start, [sidecar.sealer.seal_event(make_read_intent(), text, 1) for text in texts])
    )
    await sidecar.receive_message(wire.RecordsAck, seq=7)
    monkeypatch.setattr(FakeSidecar, "oldest", Position(2**52, bytes(32)))
    await (await review.connect_sidecar(pod="one")).record_events(make_read_intent("/far"))
    assert [entry["event"]["event"] for entry in await get_timeline(review, "one")][1:] == [
        "intent",
        *["unreadable"] * 6,
    ]
    assert [entry["seq"] for entry in await get_timeline(review, "one", "block=1")] == [2**52, 2**52 + 1]
    assert await search_records(review, "rule=read") == [("one", 2**52 + 1), ("one", 1)]
