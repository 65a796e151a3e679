"""The SSH limits, through a real sidecar. Limits that take too long to reach are lowered."""

import asyncio
from contextlib import asynccontextmanager

import asyncssh
import pytest

from outgate_sidecar.ssh import pool, server
from outgate_sidecar.ssh.sftp import packets, session
from outgate_sidecar.ssh.sftp import upstream as paths
from tests.support.prerequisites import wait_until
from tests.support.sshd import HOST, export_public_key
from tests.support.upstream import read_until_closed, serve_script, wait_forever


class NoAuthServer(asyncssh.SSHServer):
    def begin_auth(self, username):
        return False


@asynccontextmanager
async def connect_to_custom_server(box, server_factory, **options):
    """Connect through the sidecar to a server created by `server_factory`."""
    key = asyncssh.generate_private_key("ssh-ed25519")
    async with asyncssh.listen(
        "127.0.0.1", 0, server_factory=server_factory, server_host_keys=[key], **options
    ) as listener:
        port = listener.get_port()
        box.apply_rules(
            box.build_rule(commands=["cat"], stdin=True, hosts=[f"{HOST}:{port}"], hostKeys=[export_public_key(key)])
        )
        async with await box.connect(port) as client:
            yield client
        box.apply_rules()
        await box.proxy.stop()


async def test_variables_over_total_size_limit_are_refused(box):
    box.apply_rules(box.build_rule(commands=["true"], env=["V*"]))
    async with await box.connect() as client:
        for count, status in ((3, 0), (4, 126)):
            result = await client.run(
                "true", env={f"V{n}": "x" * (server.MAX_VARIABLE_BYTES // 4) for n in range(count)}
            )
            assert (result.exit_status, "too-large" in result.stderr) == (status, bool(status))


async def test_a_client_that_stalls_in_the_handshake_is_closed(box, monkeypatch):
    monkeypatch.setitem(server._SERVER_OPTIONS, "login_timeout", server._SERVER_OPTIONS["login_timeout"] / 300)
    box.apply_rules(box.build_rule(commands=["true"]))
    reader, writer = await box.proxy.connect(f"{HOST}:{box.sshd.port}")
    writer.write(b"SSH-2.0-Slow\r\n")
    assert (await read_until_closed(reader)).startswith(b"SSH-2.0-OpenSSH_compatible Outgate")


async def test_a_session_with_no_command_is_closed(box, monkeypatch):
    monkeypatch.setattr(server, "START_TIMEOUT_SECONDS", 0.05)
    box.apply_rules(box.build_rule(commands=["true"]))
    async with await box.connect() as client:
        # asyncssh has no call that opens a session and then asks for nothing.
        channel = asyncssh.SSHClientChannel(client, asyncio.get_running_loop(), "strict", None, "strict", 2**20, 2**15)
        await channel._open(b"session")
        await wait_until(channel.get_exit_status)
        assert channel.get_exit_status() == 126


async def test_upstream_login_timeout_fails_command(box, monkeypatch):
    monkeypatch.setattr(pool, "RESPONSE_TIMEOUT_SECONDS", 0.1)
    async with serve_script(wait_forever) as port:
        box.apply_rules(box.build_rule(commands=["true"], hosts=[f"{HOST}:{port}"]))
        async with await box.connect(port) as client:
            result = await client.run("true", timeout=15)
    assert (result.exit_status, result.stderr[:24], "timed out" in result.stderr) == (
        126,
        "outgate: upstream-failed",
        True,
    )


async def test_a_server_that_never_opens_the_channel_fails_the_command(box, monkeypatch):
    pending_forever = asyncio.Future()

    class StallingServer(NoAuthServer):
        def auth_completed(self):
            monkeypatch.setattr(pool, "RESPONSE_TIMEOUT_SECONDS", 0.1)

        def session_requested(self):
            return pending_forever

    async with connect_to_custom_server(box, StallingServer) as client:
        result = await client.run("cat", timeout=15)
        pending_forever.cancel()
    assert (result.exit_status, result.stderr[:24], "not open" in result.stderr) == (
        126,
        "outgate: upstream-failed",
        True,
    )


async def test_pool_shares_connections_and_limits_idle_count_and_time(box, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_CONNECTIONS", 2)
    connections = []

    class CountingServer(NoAuthServer):
        def connection_made(self, connection):
            connections.append(connection)

    async def cat(process):
        process.stdout.write("started\n")
        await process.stdin.read()
        process.exit(0)

    def get_open_states():
        return [not connection.is_closed() for connection in connections]

    async with connect_to_custom_server(box, CountingServer, process_factory=cat) as client:
        processes = []
        for index in range(2 * pool.CHANNELS_PER_CONNECTION + 1):
            processes.append(await client.create_process("cat"))
            await processes[-1].stdout.readline()
            assert len(connections) == index // pool.CHANNELS_PER_CONNECTION + 1
        for process in processes:
            await process.communicate("end")
        await wait_until(lambda: get_open_states() == [False, True, True])
        monkeypatch.setattr(pool, "IDLE_TIMEOUT_SECONDS", 0.05)
        await client.run("cat", input="end")
        await wait_until(lambda: get_open_states() == [False, False, True])


async def test_secret_prefix_is_flushed_after_timeout_and_remainder_is_masked(box, tmp_path):
    secret = box.sshd.secrets["key"].strip()
    (tmp_path / "key").write_text(secret)
    box.apply_rules(box.build_rule(anyCommand=True, stdin=True))
    async with await box.connect() as client:
        process = await client.create_process(f"cd {tmp_path}; head -c 20 key; read x; tail -c +21 key")
        assert await asyncio.wait_for(process.stdout.readexactly(20), 20) == secret[:20]
        assert (await process.communicate("\n"))[0] == "*" * len(secret[20:])


async def test_an_openssh_client_is_offered_only_aes_gcm(box):
    box.apply_rules(box.build_rule(commands=["true"]))

    async def is_cipher_rejected():
        """Under load the client's banner may arrive after the timeout, and it is then offered more ciphers."""
        return b"no matching cipher" in (await box.run_ssh("true", "-caes128-ctr"))[2]

    await wait_until(is_cipher_rejected)
    assert (await box.run_ssh("true", "-caes256-gcm@openssh.com"))[0] == 0


@pytest.fixture
async def sftp(box, tmp_path):
    (tmp_path / "file").write_text("text")
    box.apply_rules(box.build_rule(sftp={"read": ["/**"]}))
    async with await box.connect() as client, client.start_sftp_client(sftp_version=6) as sftp_client:
        yield sftp_client


async def test_sftp_negotiates_version_3_and_limits_open_files(sftp, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "MAX_OPEN_FILES", 2)
    assert sftp.version == 3
    first, _ = [await sftp.open(tmp_path / "file") for _ in range(2)]
    with pytest.raises(asyncssh.SFTPError, match="2 files open"):
        await sftp.open(tmp_path / "file")
    await first.close()
    await sftp.open(tmp_path / "file")


async def test_an_sftp_path_is_refused_when_too_long_too_deep_or_through_too_many_links(sftp, tmp_path):
    target = "file"
    for count in range(1, paths.MAX_SYMLINKS + 2):
        (tmp_path / str(count)).symlink_to(target)
        target = str(count)
    assert (await sftp.stat(tmp_path / str(paths.MAX_SYMLINKS))).size == 4
    assert not await sftp.exists("/a" * paths.MAX_PATH_DEPTH)
    for path, expected_message in (
        ("/" + "a" * paths.MAX_PATH_LENGTH, "4096 characters"),
        ("/a" * (paths.MAX_PATH_DEPTH + 1), "64 segments"),
        (tmp_path / target, "over 16 symbolic links"),
    ):
        with pytest.raises(asyncssh.SFTPError, match=expected_message):
            await sftp.stat(path)


async def test_oversized_sftp_packet_is_refused_by_its_length_field(box):
    box.apply_rules(box.build_rule(sftp={"read": ["/**"]}))
    async with await box.connect() as client:
        request_bytes = packets.encode_packet(packets.PacketType.INIT, 3) + (packets.MAX_PACKET_BYTES + 1).to_bytes(4)
        result = await client.run(subsystem="sftp", input=request_bytes, encoding=None)
    assert (result.exit_status, b"may have 5 to" in result.stderr) == (126, True)
