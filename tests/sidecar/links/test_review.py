import asyncio

from outgate_review.sidecars.ingest import RecordIngester
from outgate_sidecar.session.journal import SEGMENT_BYTES
from tests.support.prerequisites import wait_until
from tests.support.records import make_read_intent
from tests.support.sidecar import start_sidecar


async def test_backlog_of_several_segments_is_sent_in_one_round_trip(tmp_path, monkeypatch):
    async with start_sidecar(tmp_path, {}) as proxy:
        journal, link = proxy.sidecar.session.journal, proxy.sidecar.review
        await link.wait_until_stored(journal.seq)
        sent, may_store, store, read_records = [], asyncio.Event(), RecordIngester.store_batch, journal.read_records

        async def store_later(*arguments):
            await may_store.wait()
            await store(*arguments)

        monkeypatch.setattr(RecordIngester, "store_batch", store_later)
        monkeypatch.setattr(journal, "read_records", lambda seq: sent.append(seq) or read_records(seq))
        for _ in range(4):
            journal.append(make_read_intent("/" + "x" * (SEGMENT_BYTES // 2)))
        try:
            await wait_until(lambda: len(sent) >= 4, 10)
        finally:
            may_store.set()
        await wait_until(lambda: link.stored_seq == journal.seq)
