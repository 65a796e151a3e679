"""The stored versions of policies, and the stream of entries, on both databases."""

import json

from outgate import events
from outgate.model.spec import Spec
from outgate.wire.policies import PolicyUpload, compute_hash, encode_document
from outgate_review.audit import entry_stream, retention
from outgate_review.db import policies, tables
from outgate_review.keyring import get_time_micros
from tests.support.records import make_read_intent
from tests.support.review_replica import on_both_databases


async def upload_version(sidecar, account):
    document = encode_document("ci-fixer", "", Spec(service_accounts=(account,)))
    await sidecar.send(PolicyUpload(document))
    await sidecar.record_events(events.Loaded("uid", 1, 1, False, compute_hash(document)))
    return compute_hash(document)


async def list_hashes(review):
    return [version["sha256"] for version in await review.call_ok("GET", "/v1/policies")]


@on_both_databases
async def test_version_is_kept_once_and_history_is_bounded(review, monkeypatch):
    sidecars = [await review.connect_sidecar(pod=pod) for pod in ("one", "two")]
    (first_hash,) = {await upload_version(sidecar, "a") for sidecar in sidecars}
    second_hash = await upload_version(sidecars[0], "b")
    assert await list_hashes(review) == [second_hash, first_hash]
    assert (await review.call_api("GET", f"/v1/policies/other/{first_hash}"))[0] == 404
    monkeypatch.setattr(policies, "MAX_POLICY_HISTORY_BYTES", 120)
    newest_hash = await upload_version(sidecars[0], "c")
    assert await list_hashes(review) == [newest_hash]


@on_both_databases
async def test_retention_deletes_a_version_only_with_its_last_session(install, monkeypatch):
    review = await install.start_replica(audit={"retention": "1d"})
    sha256 = await upload_version(await review.connect_sidecar(), "a")
    monkeypatch.setattr(retention, "get_time_micros", lambda: get_time_micros() + int(5 * 86400e6))
    await retention.apply_retention(review.context)
    assert await list_hashes(review) == [sha256]
    async with review.context.database.write() as tx:
        await tx.execute(tables.sessions.update().values(policy="another"))
    await retention.apply_retention(review.context)
    assert await list_hashes(review) == []


@on_both_databases
async def test_stream_has_each_entry_once_even_if_the_index_is_damaged(review, monkeypatch):
    monkeypatch.setattr(entry_stream, "PAGE_BYTES", 1)
    sidecars = [await review.connect_sidecar(pod=pod) for pod in ("one", "two")]
    for sidecar in sidecars:
        await sidecar.record_events(*[make_read_intent()] * 1030)

    async def read_keys():
        keys, cursor = [], ""
        for _ in range(20):
            header, *entries = map(
                json.loads, (await review.call_ok("GET", f"/v1/entries?cursor={cursor}")).splitlines()
            )
            keys += [(entry["session"], entry["seq"]) for entry in entries]
            if not (cursor := header["cursor"]):
                break
        return keys

    expected = [(sidecar.session, seq) for sidecar in sidecars for seq in range(1031)]
    assert await read_keys() == expected
    async with review.context.database.write() as tx:
        await tx.execute(tables.blocks.update().filter_by(number=1024).values(packed=b"damaged"))
    assert await read_keys() == expected
