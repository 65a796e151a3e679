"""Inbound connections from an external client to a server in a captured pod."""

import asyncio
import os
import resource
import socket
from contextlib import suppress

import pytest

from outgate.pod import INBOUND_PORT
from outgate_sidecar.capture import inbound
from tests.support.pod import run_pod
from tests.support.pod_network import POD_ADDRESS
from tests.support.prerequisites import wait_until

INBOUND_SPEC = {"inbound": {"ports": [8080]}}


async def handle_echo(reader, writer):
    with suppress(OSError):
        writer.write(writer.get_extra_info("peername")[0].encode() + b"\n")
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()


async def start_agent_server(pod, port):
    return await asyncio.start_server(
        handle_echo, sock=pod.network.create_socket(lambda: socket.create_server(("", port)))
    )


async def connect_to_agent(pod, port):
    """Return the streams, or None if the agent is unreachable. The agent first sends the peer address."""
    client = pod.external.create_socket(socket.socket)
    client.setblocking(False)
    with suppress(OSError):
        await asyncio.wait_for(asyncio.get_running_loop().sock_connect(client, (POD_ADDRESS, port)), 1)
        reader, writer = await asyncio.open_connection(sock=client)
        if greeting := await reader.readline():
            assert greeting == f"{POD_ADDRESS}\n".encode()
            return reader, writer
    return None


@pytest.mark.timeout(120)
async def test_port_is_reachable_only_while_the_policy_lists_it_and_the_sidecar_runs():
    async with run_pod(INBOUND_SPEC, inbound_ports=(8080,)) as pod:
        servers = [await start_agent_server(pod, port) for port in (8080, 8081)]
        reader, writer = await wait_until(lambda: connect_to_agent(pod, 8080))
        writer.write(sent := os.urandom(4 * 2**20))
        writer.write_eof()
        assert await reader.read() == sent

        for closed_spec in ({}, INBOUND_SPEC | {"locked": True}):
            reader, writer = await wait_until(lambda: connect_to_agent(pod, 8080))
            await pod.apply_policy(closed_spec)
            with suppress(ConnectionResetError):
                assert await reader.read() == b""
            assert not await connect_to_agent(pod, 8080)
            await pod.apply_policy({"inbound": {"ports": [8080, 8081]}})
        assert await wait_until(lambda: connect_to_agent(pod, 8080))
        assert not await connect_to_agent(pod, 8081)
        assert not await connect_to_agent(pod, INBOUND_PORT)

        assert await pod.stop_sidecar() == 0
        servers.append(await start_agent_server(pod, INBOUND_PORT))
        assert not await connect_to_agent(pod, 8080)
        assert "Traceback" not in pod.log.read_text()
        for server in servers:
            server.close()


async def test_connection_over_the_limit_is_closed_until_another_ends():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    async with run_pod(INBOUND_SPEC, inbound_ports=(8080,)) as pod:
        server = await start_agent_server(pod, 8080)
        clients = [await wait_until(lambda: connect_to_agent(pod, 8080)) for _ in range(inbound.MAX_CONNECTIONS)]
        assert not await connect_to_agent(pod, 8080)
        clients.pop()[1].close()
        clients.append(await wait_until(lambda: connect_to_agent(pod, 8080)))
        for endpoint in (server, *(writer for _, writer in clients)):
            endpoint.close()
