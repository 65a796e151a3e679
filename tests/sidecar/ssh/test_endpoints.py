import asyncio

import asyncssh

from outgate_sidecar.ssh.endpoints import UpstreamEndpoint

WINDOW_BYTES = 2**20


class NoAuthServer(asyncssh.SSHServer):
    def begin_auth(self, username):
        return False


async def test_slow_reader_bounds_buffered_bytes():
    sent_bytes = received_bytes = max_buffered_bytes = 0

    async def flood(process):
        nonlocal sent_bytes
        while sent_bytes < 48 * WINDOW_BYTES:
            process.stdout.write(bytes(32768))
            sent_bytes += 32768
            await process.stdout.drain()
        process.exit(0)

    keys = [asyncssh.generate_private_key("ssh-ed25519")]
    listener = asyncssh.listen(
        "127.0.0.1", 0, server_factory=NoAuthServer, server_host_keys=keys, process_factory=flood, encoding=None
    )
    async with (
        listener as server,
        asyncssh.connect("127.0.0.1", server.get_port(), known_hosts=None, config=None, agent_path=None) as client,
    ):
        _, endpoint = await client.create_session(UpstreamEndpoint, "flood", encoding=None, window=WINDOW_BYTES)
        while data := (await endpoint.read())[0]:
            received_bytes += len(data)
            await asyncio.sleep(0.01)
            max_buffered_bytes = max(max_buffered_bytes, sent_bytes - received_bytes)
    assert received_bytes == 48 * WINDOW_BYTES
    assert max_buffered_bytes < 4 * WINDOW_BYTES
