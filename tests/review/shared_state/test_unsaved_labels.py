import errno
import logging
import os

from outgate_sidecar.session import state_file


async def test_store_label_that_cannot_be_saved_withholds_the_response(team, monkeypatch, caplog):
    def raise_no_space(*_arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await (await team.write_tainted_note()).stop()
    reader = await team.start_pod("reader")
    assert (await reader.client.post("/log")).status_code == 200
    with monkeypatch.context() as patch, caplog.at_level(logging.CRITICAL, "outgate_sidecar.session.session"):
        patch.setattr(state_file, "write_atomically", raise_no_space)
        assert (await reader.client.get("/notes")).json()["reason"] == "cannot-record"
    assert team.injected_address in (await reader.client.get("/notes")).text
    assert reader.sidecar.session.state_file.load().labels == {"untrusted"}
