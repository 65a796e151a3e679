import shutil

from outgate import events
from tests.support.records import export_and_verify
from tests.support.sidecar import start_sidecar


async def test_sidecar_continues_after_backup_restore_and_loss_is_reported(tmp_path):
    async with start_sidecar(tmp_path, {}) as proxy:
        review, journal = proxy.review, proxy.sidecar.session.journal
        await proxy.get_events()
        await review.stop()
        shutil.copytree(review.state, tmp_path / "backup")
        await review.start()
        for _ in range(4):
            journal.append(events.Transcribed(1, "output", "x" * 600_000))
        await proxy.get_events()
        await review.stop()
        shutil.rmtree(review.state)
        (tmp_path / "backup").rename(review.state)
        await review.start()
        journal.append(events.Transcribed(1, "output", "after"))
        assert [len(event.text) for event in await proxy.get_events(events.Transcribed)] == [600_000, 5]
        await proxy.stop()
        first, second = (await export_and_verify(review)).notes
    assert "no closing record" in first
    assert "review had lost 3 records" in second
