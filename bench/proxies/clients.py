"""Clients that time single events, which a load generator cannot do."""

import asyncio
import socket
import statistics
import time

import dns.message
from aiohttp import web
from websockets.sync.client import connect

from bench.proxies.environment import SECRET, STREAM_PORT, BenchEnvironment
from bench.proxies.peers import HOST
from tests.support.pod_network import EXTERNAL_ADDRESS

EVENT_COUNT = 500


def get_percentile(values: list[float], percent: int) -> float:
    return statistics.quantiles(values, n=100)[percent - 1]


def open_socket(environment: BenchEnvironment, port: int, address: str, *, direct: bool = False) -> socket.socket:
    """Connect to `address`.

    With `direct`, connect from the upstream's network namespace, which bypasses every proxy.
    """
    tcp_socket = environment.pod.external.create_socket(socket.socket) if direct else environment.create_socket()
    tcp_socket.connect((address, port))
    tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tcp_socket


def measure_latencies(environment: BenchEnvironment, tcp_socket: socket.socket, seconds: float) -> list[float]:
    """Send one request per millisecond, and return the latencies in microseconds.

    Each is measured from the scheduled send time, to avoid coordinated omission.
    """
    request = f"GET /files/1k HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {SECRET}\r\n\r\n".encode()
    if tcp_socket.getpeername()[0] == "127.0.0.1":
        request = request.replace(f"Authorization: Bearer {SECRET}\r\n".encode(), b"")
    samples = []
    with environment.create_tls_context().wrap_socket(tcp_socket, server_hostname=HOST) as tls:
        due = None
        for _ in range(int(seconds * 1000) + 1):
            while due and (wait := due - time.perf_counter()) > 0:
                time.sleep(wait - 0.0002 if wait > 0.0003 else 0)
            tls.sendall(request)
            response = b""
            while len(response.partition(b"\r\n\r\n")[2]) < 1024:
                response += tls.recv(65536)
                assert response.startswith(b"HTTP/1.1 200"), response
            now = time.perf_counter()
            samples += [(now - due) * 1e6] if due else []
            due = (due or now) + 0.001
    return samples


async def handle_stream(request: web.BaseRequest) -> web.StreamResponse:
    """/events streams timestamps, /socket is a WebSocket echo, and any other path is an idle stream."""
    if request.path == "/socket":
        echo = web.WebSocketResponse()
        await echo.prepare(request)
        async for message in echo:
            await echo.send_str(message.data)
        return echo
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(EVENT_COUNT if request.path == "/events" else 0):
        await asyncio.sleep(0.002)
        await response.write(b"data: %f\n\n" % time.perf_counter())
    while request.transport and not request.transport.is_closing():
        await asyncio.sleep(0.5)
    return response


def measure_event_delays(environment: BenchEnvironment, *, direct: bool) -> list[float]:
    with environment.create_tls_context().wrap_socket(
        open_socket(environment, STREAM_PORT, EXTERNAL_ADDRESS, direct=direct), server_hostname=HOST
    ) as tls:
        tls.sendall(f"GET /events HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        sent = (float(line[6:]) for line in tls.makefile("rb") if line.startswith(b"data: "))
        return [(time.perf_counter() - at) * 1e6 for at, _ in zip(sent, range(EVENT_COUNT - 1), strict=False)]


def measure_websocket_round_trips(environment: BenchEnvironment, *, direct: bool) -> list[float]:
    tcp_socket = open_socket(environment, STREAM_PORT, EXTERNAL_ADDRESS, direct=direct)
    with connect(
        f"wss://{HOST}:{STREAM_PORT}/socket", sock=tcp_socket, ssl=environment.create_tls_context(), compression=None
    ) as echo:
        return [_measure_microseconds(lambda: (echo.send("x" * 1024), echo.recv())) for _ in range(EVENT_COUNT)]


def measure_dns_lookups(environment: BenchEnvironment) -> list[float]:
    with environment.pod.network.create_socket(lambda: socket.socket(type=socket.SOCK_DGRAM)) as client:
        client.connect((EXTERNAL_ADDRESS, 53))
        queries = [dns.message.make_query(f"host-{number}.test", "A").to_wire() for number in range(EVENT_COUNT)]
        return [_measure_microseconds(lambda query=query: (client.send(query), client.recv(512))) for query in queries]


def _measure_microseconds(operation) -> float:
    start = time.perf_counter()
    operation()
    return (time.perf_counter() - start) * 1e6
