import asyncio

import asyncssh
import pytest

from outgate import events
from tests.support.prerequisites import wait_until
from tests.support.upstream import serve_script


@pytest.fixture
async def echo_port():
    async def echo_uppercase(reader, writer):
        writer.write(b"hello\n")
        writer.write((await reader.read()).upper())
        await writer.drain()

    async with serve_script(echo_uppercase) as port:
        yield port


async def test_a_listed_destination_is_reached_and_recorded(box, echo_port):
    box.apply_rules(box.build_rule(forward=[f"localhost:{echo_port}"]))
    assert await box.run_ssh(None, "-W", f"LocalHost:{echo_port}", input=b"abc") == (0, b"hello\nABC", b"")
    [intent] = await box.proxy.get_events(events.Intent)
    [outcome] = await wait_until(lambda: box.proxy.get_events(events.Outcome))
    assert intent.target.endswith(f"(forward to localhost:{echo_port})")
    assert (outcome.sent, outcome.received) == (3, 9)


@pytest.mark.parametrize("fields", [{"anyCommand": True}, {"forward": ["localhost:1"]}])
async def test_any_other_destination_is_refused_with_the_reason(box, echo_port, fields):
    box.apply_rules(box.build_rule(**fields))
    status, stdout, stderr = await box.run_ssh(None, "-W", f"localhost:{echo_port}")
    assert (status, stdout) == (255, b"")
    assert b"outgate: no-rule" in stderr


async def test_a_held_forward_opens_once_approved_and_a_lock_closes_it(box, echo_port):
    box.apply_rules(box.build_rule(forward=[f"127.0.0.1:{echo_port}"], effect="approve"))
    async with await box.connect() as client:
        open_task = asyncio.create_task(client.open_connection("127.0.0.1", echo_port))
        await box.review.submit_vote((await box.review.wait_for_card())["id"])
        reader, _ = await open_task
        assert await reader.readline() == b"hello\n"
        await box.review.lock()
        assert await reader.read() == b""


async def test_remote_and_socket_forwards_are_refused_and_recorded(box, echo_port, tmp_path):
    box.apply_rules(box.build_rule(anyCommand=True, forward=[f"localhost:{echo_port}"]))
    async with await box.connect() as client:
        with pytest.raises(asyncssh.ChannelListenError):
            await client.forward_remote_port("127.0.0.1", 0, "127.0.0.1", echo_port)
        with pytest.raises(asyncssh.ChannelOpenError):
            await client.open_unix_connection(str(tmp_path / "socket"))
        with pytest.raises(asyncssh.ChannelOpenError, match="malformed"):
            await client.open_connection("not a name", echo_port)
    assert len(await box.proxy.get_events(events.Refused)) == 3
