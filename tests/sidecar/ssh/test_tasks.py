"""The tasks of an SSH connection end with it, and an exception in one is logged and affects only its channel."""

import asyncio
import socket

import asyncssh
import pytest

from outgate.action import Destination
from outgate_sidecar.ssh import server
from outgate_sidecar.ssh.channel import AgentChannel, run_until_first_completes
from tests.support.prerequisites import wait_until
from tests.support.sshd import HOST, USER


def raise_error(*_):
    raise ZeroDivisionError


async def test_exception_in_session_task_closes_only_its_channel(box, monkeypatch, caplog):
    box.apply_rules(box.build_rule(commands=["echo *"]))
    monkeypatch.setattr(AgentChannel, "write_notice", raise_error)
    async with await box.connect() as client:
        assert (await client.run("id", timeout=20)).exit_status is None
        assert (await client.run("echo up")).stdout == "up\n"
        await wait_until(lambda: not box.proxy.sidecar._dispatcher.ssh.channel_tasks)
    assert "an SSH channel failed: ZeroDivisionError" in caplog.text
    caplog.clear()


async def test_exception_in_forward_task_refuses_its_channel(box, monkeypatch, caplog):
    box.apply_rules(box.build_rule(commands=["echo *"]))
    monkeypatch.setattr(AgentChannel, "record_refusal", raise_error)
    async with await box.connect() as client:
        with pytest.raises(asyncssh.ChannelOpenError):
            await asyncio.wait_for(client.open_connection("not a name", 1), 20)
        assert (await client.run("echo up")).stdout == "up\n"
    assert "an SSH channel failed: ZeroDivisionError" in caplog.text
    caplog.clear()


async def test_cancelled_connection_leaves_no_channel_task(box, monkeypatch):
    monkeypatch.setattr(server, "run_command", lambda *_: asyncio.Event().wait())
    frontend = box.proxy.sidecar._dispatcher.ssh
    client_socket, server_socket = socket.socketpair()
    server_socket.setblocking(False)
    serve_task = asyncio.create_task(frontend.serve(server_socket, Destination("ssh", HOST, box.sshd.port)))
    options = {"known_hosts": None, "client_keys": None, "config": None}
    async with asyncssh.connect(HOST, sock=client_socket, username=USER, **options) as client:
        await client.create_process("cat")
        [channel_task] = frontend.channel_tasks
        serve_task.cancel()
        await asyncio.wait([serve_task])
        assert channel_task.cancelled()


async def test_exception_during_subtask_cancellation_is_logged(caplog):
    async def fail_on_cancellation():
        try:
            await asyncio.Event().wait()
        finally:
            raise_error()

    await run_until_first_completes(asyncio.sleep(0), fail_on_cancellation())
    assert "subtask failed: ZeroDivisionError" in caplog.text
