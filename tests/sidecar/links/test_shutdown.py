"""A sidecar that stops while review is down loses no record."""

import asyncio
import json

import msgspec
import pytest
from msgspec.structs import replace

from outgate import events
from outgate.wire.log_format import format_batch, parse_batches
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from outgate_sidecar.session.journal import SEGMENT_BYTES
from outgate_sidecar.sidecar import Sidecar
from tests.support.prerequisites import wait_until
from tests.support.records import make_read_intent
from tests.support.review import run_outgate
from tests.support.sidecar import start_sidecar


async def stop_review(proxy):
    await proxy.get_events()
    await proxy.review.stop()
    await wait_until(lambda: not proxy.sidecar.review.is_up)
    for index in range(200):
        proxy.sidecar.session.journal.append(make_read_intent(f"/private/{index}"))


async def import_log(review, text):
    (review.state / "pod.log").write_text(text, newline="")
    return await run_outgate("audit", "import", "--state", review.state, review.state / "pod.log")


def assert_chain_is_complete(review, read_count=200):
    stored = [record.body for record in review.read_records()]
    assert (sum(isinstance(event, events.Intent) for event in stored), stored[-1]) == (read_count, events.Closed())


async def test_unstored_records_are_imported_from_a_decorated_log_and_forgeries_are_refused(tmp_path, capfd, caplog):
    async with start_sidecar(tmp_path, {}, grace_seconds=1) as proxy:
        await stop_review(proxy)
        proxy.sidecar.session.journal.append(make_read_intent("/" + "x" * SEGMENT_BYTES))
    assert "review has not stored 202 records" in caplog.text
    lines = capfd.readouterr().err.splitlines()
    batches, errors = parse_batches(line.encode() for line in lines)
    assert (len(batches) > 1, errors) == (True, [])
    assert not any(b"private" in batch.records.frames for batch in batches)

    forged = b"".join(format_batch(batches[0].session, replace(batches[0].records, signature=bytes(64)))).decode()
    stored_count = len(proxy.review.read_records())
    status, _, error = await import_log(proxy.review, forged + "\n".join(lines[1:]))
    assert (status, len(proxy.review.read_records())) == (1, stored_count)
    for expected in ("is not signed by the chain's key", "lines are missing or damaged", "leave a gap"):
        assert expected in error

    formats = ["{}\r\n", "[pod/agent/outgate] 2027-01-07T09:00:00.1Z {}\nanother line\n"]
    log = "".join(formats[index % 2].format(line) for index, line in enumerate(lines))
    status, output, _ = await import_log(proxy.review, log)
    assert (status, "imported 202 records" in output) == (0, True)
    assert_chain_is_complete(proxy.review, 201)
    status, output, _ = await import_log(proxy.review, "\n".join(json.dumps({"log": line}) for line in lines[::-1]))
    assert (status, "imported 0 records" in output) == (0, True)

    async with proxy.review as review:
        (tmp_path / "export").write_bytes(await review.fetch_export())
    assert (await run_outgate("audit", "verify", tmp_path / "export", "--key", review.state / "audit.pub"))[0] == 0


async def test_records_are_logged_first_and_still_stored_if_review_returns_in_the_grace_period(tmp_path, caplog):
    async with start_sidecar(tmp_path, {}, grace_seconds=60) as proxy:
        await stop_review(proxy)
        stop_task = asyncio.create_task(proxy.stop())
        await wait_until(lambda: "review has not stored 201 records" in caplog.text)
        await proxy.review.start()
        await proxy.review.lock()
        await stop_task
    assert "no import is needed" in caplog.text
    assert_chain_is_complete(proxy.review)


@pytest.mark.parametrize("is_local_run", [False, True])
async def test_sidecar_restarted_during_the_outage_logs_its_spool(tmp_path, capfd, is_local_run):
    async with start_sidecar(tmp_path, {}, grace_seconds=1) as proxy:
        await stop_review(proxy)
        await proxy.stop_without_closing_record()
    capfd.readouterr()
    async with Sidecar(proxy.sidecar.settings, create_empty_backend(), None, tmp_path if is_local_run else None).run():
        pass
    log = next(tmp_path.glob("unstored-*.log")).read_text() if is_local_run else capfd.readouterr().err
    async with proxy.review as review:
        for batch in parse_batches(log.encode().splitlines())[0]:
            await review.call_ok("POST", f"/v1/sessions/{batch.session}/records", msgspec.to_builtins(batch.records))
    assert_chain_is_complete(proxy.review)
