"""Network namespaces with no uplink: one for a pod, and one for everything that the pod can reach."""

import asyncio
import ctypes
import socket
import ssl
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
from aiohttp import web

from tests.support.prerequisites import require_program, wait_until
from tests.support.upstream import Handler

EXTERNAL_ADDRESS, POD_ADDRESS = "10.7.0.1", "10.7.0.2"
EXTERNAL_IPV6_ADDRESS, POD_IPV6_ADDRESS = "fd07::1", "fd07::2"

_CLONE_NEWNET = 0x40000000


class Namespace:
    """A new network namespace, or only a new mount namespace within `parent`. It ends with this process."""

    def __init__(self, stack: AsyncExitStack, parent: Namespace | None = None, etc: Path | None = None) -> None:
        """The files in `etc` are bind-mounted over those in /etc."""
        self._stack = stack
        unshare_command = [*parent.nsenter_command, "unshare", "--mount"] if parent else ["unshare", "--mount", "--net"]
        process = subprocess.Popen([*unshare_command, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        stack.enter_context(process)
        stack.callback(process.kill)
        process.stdin.write(b".")
        assert process.stdout.read(1) == b".", "cannot make a namespace"
        self.pid = process.pid
        self.nsenter_command = [require_program("nsenter"), f"--target={process.pid}", "--net", "--mount", "--"]
        for file in etc.iterdir() if etc else ():
            subprocess.run([*self.nsenter_command, "mount", "--bind", file, f"/etc/{file.name}"], check=True)

    def configure(self, *lines: str) -> None:
        subprocess.run(
            [*self.nsenter_command, require_program("ip"), "-batch", "-"], input="\n".join(lines).encode(), check=True
        )

    def create_socket(self, socket_factory: Callable[[], socket.socket]) -> create_socket.socket:
        """Call `socket_factory` inside this namespace. The socket remains in it, whichever thread uses it."""

        def create_in_namespace() -> socket.socket:
            with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return socket_factory()

        with ThreadPoolExecutor(1) as thread:
            return self._stack.enter_context(thread.submit(create_in_namespace).result())


class ExternalNetwork(Namespace, asyncio.DatagramProtocol):
    """Its DNS server resolves every name under .test to `EXTERNAL_ADDRESS`, and logs each query in `dns_queries`.

    Start a server there with `start_server` or `serve`, or on the machine's loopback with `forward`.
    """

    def __init__(self, stack: AsyncExitStack, *, ipv6_only: bool = False) -> None:
        super().__init__(stack)
        self.family = socket.AF_INET6 if ipv6_only else socket.AF_INET
        self.address, self.pod_address = (
            (EXTERNAL_IPV6_ADDRESS, POD_IPV6_ADDRESS) if ipv6_only else (EXTERNAL_ADDRESS, POD_ADDRESS)
        )
        self.url_host = f"[{self.address}]" if ipv6_only else self.address
        # Further records, by name and type, in zone file syntax.
        self.dns_records: dict[tuple[str, str], list[str]] = {}
        self.dns_queries: list[str] = []
        # Names outside .test that resolve too, for clients with a fixed host.
        self.extra_hosts: set[str] = set()

    async def connect_pod(self, pod: Namespace) -> None:
        suffix = "/64 nodad" if self.family == socket.AF_INET6 else "/24"
        self.configure(
            f"link add pod type veth peer name eth0 netns {pod.pid}",
            *(f"addr add {self.address}{suffix} dev pod", "link set pod up", "link set lo up"),
        )
        pod.configure(
            f"addr add {self.pod_address}{suffix} dev eth0",
            "link set eth0 up",
            "link set lo up",
            f"route add default via {self.address}",
        )
        dns_socket = self.create_socket(lambda: socket.socket(self.family, socket.SOCK_DGRAM))
        dns_socket.bind((self.address, 53))
        self._dns, _ = await asyncio.get_running_loop().create_datagram_endpoint(lambda: self, sock=dns_socket)
        self._stack.callback(self._dns.abort)

    def datagram_received(self, data: bytes, addr: tuple) -> None:
        response = dns.message.make_response(dns.message.from_wire(data), recursion_available=True)
        question = response.question[0]
        self.dns_queries.append(name := question.name.to_text(omit_final_dot=True))
        if not name.endswith(".test") and name not in self.extra_hosts:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == (dns.rdatatype.A if self.family == socket.AF_INET else dns.rdatatype.AAAA):
            response.answer.append(dns.rrset.from_text(question.name, 30, "IN", question.rdtype, self.address))
        elif records := self.dns_records.get((name, question.rdtype.name)):
            response.answer.append(dns.rrset.from_text(question.name, 30, "IN", question.rdtype, *records))
        self._dns.sendto(response.to_wire(), addr)

    def listen(self, port: int) -> socket.socket:
        return self.create_socket(lambda: socket.create_server((self.address, port), family=self.family))

    async def serve(self, port: int, handler: Handler, context: ssl.SSLContext | None = None) -> None:
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.05)
        await runner.setup()
        await web.SockSite(runner, self.listen(port), ssl_context=context).start()
        self._stack.push_async_callback(runner.cleanup)

    async def start_server(self, port: int, *arguments: object) -> None:
        """Runs a server's command, and waits until it listens on the port."""
        server = subprocess.Popen([*self.nsenter_command, *map(str, arguments)], stdout=subprocess.DEVNULL)
        self._stack.enter_context(server)
        self._stack.callback(server.kill)

        def is_listening() -> bool:
            assert server.poll() is None, f"{arguments[0]} exited"
            with self.create_socket(socket.socket) as probe:
                return probe.connect_ex((EXTERNAL_ADDRESS, port)) == 0

        await wait_until(is_listening, 60)

    async def forward(
        self, port: int, destination: int | str, tls: tuple[ssl.SSLContext | None, ...] = (None, None)
    ) -> None:
        """`destination` is a loopback port, or a URL that ends in one. `tls` has the server and client contexts."""
        target = int(str(destination).rpartition(":")[2])
        relay_tasks: set[asyncio.Task] = set()

        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            relay_tasks.add(asyncio.current_task())
            await relay_connection(reader, writer, target, tls[1])
            relay_tasks.remove(asyncio.current_task())

        async def close() -> None:
            server.close()
            for task in relay_tasks:
                task.cancel()
            await asyncio.gather(*relay_tasks)

        server = await asyncio.start_server(relay, sock=self.listen(port), ssl=tls[0])
        self._stack.push_async_callback(close)


async def relay_connection(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, port: int, context: ssl.SSLContext | None = None
) -> None:
    """Copy both directions between a connection and `port` on loopback."""
    writers = [writer]
    with suppress(OSError, asyncio.CancelledError):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
        writers.append(upstream_writer)
        await asyncio.gather(_copy_stream(reader, upstream_writer), _copy_stream(upstream_reader, writer))
    for open_writer in writers:
        open_writer.close()


async def _copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(2**16):
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()
