"""Runs the sidecar in a pod: captured listeners, DNS, and the readiness and metrics endpoints."""

import asyncio
import errno
import resource
import signal
import socket
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import REGISTRY
from prometheus_client.aiohttp import make_aiohttp_handler

from outgate.pod import CAPTURE_PORT, CAPTURE_PROBE_ADDRESS, DNS_PORT, INBOUND_PORT, METRICS_PORT, SidecarSettings
from outgate_sidecar.capture.inbound import InboundServer
from outgate_sidecar.credentials.backend_factories import create_empty_backend, create_vault_backend_with_login
from outgate_sidecar.net.dns import DnsServer
from outgate_sidecar.net.service_records import ServiceRecordResolver
from outgate_sidecar.net.synthetic_addresses import SyntheticAddressMap, detect_address_prefix
from outgate_sidecar.sidecar import Sidecar
from outgate_sidecar.telemetry.decision_log import log_decisions

if TYPE_CHECKING:
    from outgate_sidecar.capture.inbound_http import InboundHttpProxy

CAPTURE_CHECK_TIMEOUT_SECONDS = 5.0


class NotCapturedError(OSError):
    pass


async def run_in_pod(settings: SidecarSettings) -> None:
    """Return on SIGTERM or SIGINT. Raise `OSError` if the sidecar cannot start."""
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    sidecar = Sidecar(
        settings, create_vault_backend_with_login(settings.vault) if settings.vault else create_empty_backend()
    )
    async with AsyncExitStack() as stack:
        await _start_listeners(sidecar, stack)
        await _verify_capture(sidecar)
        await stack.enter_async_context(log_decisions(sidecar.session, sidecar.metrics, settings))
        await stack.enter_async_context(sidecar.run())
        if settings.inbound_ports:
            inbound = InboundServer(sidecar.session, settings.inbound_ports, partial(create_inbound_proxy, sidecar))
            stack.push_async_callback(inbound.close)
            loop = asyncio.get_running_loop()
            stack.callback((await loop.create_server(inbound.create_protocol, None, INBOUND_PORT, backlog=1024)).close)
        await _serve_status(sidecar, stack)
        await stop.wait()


def create_inbound_proxy(sidecar: Sidecar) -> InboundHttpProxy:
    from outgate_sidecar.capture.inbound_http import InboundHttpProxy

    return InboundHttpProxy(
        sidecar.session,
        sidecar.task_cache,
        sidecar.http_services.quotas.memory,
        sidecar.settings.policy,
        sidecar.dialer,
    )


async def _start_listeners(sidecar: Sidecar, stack: AsyncExitStack) -> None:
    address_map = SyntheticAddressMap(
        _parse_search_domains(Path("/etc/resolv.conf").read_text()), detect_address_prefix()
    )
    resolver = ServiceRecordResolver(sidecar.session, address_map)
    for family, loopback, url_host in ((socket.AF_INET, "127.0.0.1", "127.0.0.1"), (socket.AF_INET6, "::1", "[::1]")):
        try:
            server_socket = socket.create_server((loopback, CAPTURE_PORT), family=family, backlog=1024)
        except OSError as error:
            if family == socket.AF_INET6 and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue
            raise
        sidecar.listener.accept_captured(server_socket, address_map)
        for server in await DnsServer(address_map, resolver).listen(loopback, DNS_PORT):
            stack.callback(server.close)
        for port in (CAPTURE_PORT, DNS_PORT, INBOUND_PORT, METRICS_PORT):
            sidecar.dialer.forbid_url(f"http://{url_host}:{port}")


def _parse_search_domains(resolv_conf: str) -> list[str]:
    lines = [line.split() for line in resolv_conf.lower().splitlines()]
    return [domain.strip(".") for fields in lines if fields[:1] == ["search"] for domain in fields[1:]]


async def _verify_capture(sidecar: Sidecar) -> None:
    """Probe one redirect rule. The ruleset loads atomically, so if that rule is present, all are."""
    try:
        async with asyncio.timeout(CAPTURE_CHECK_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(detect_address_prefix() + CAPTURE_PROBE_ADDRESS, CAPTURE_PORT)
            await sidecar.listener.capture_verified.wait()
            writer.close()
    except OSError:
        raise NotCapturedError("the pod's traffic is not captured, so the agent must not start") from None


async def _serve_status(sidecar: Sidecar, stack: AsyncExitStack) -> None:
    async def handle_ready(request: web.Request) -> web.Response:
        if await sidecar.wait_for_leases(0.8):
            return web.Response(text="ready\n")
        missing_peer = "the review service" if sidecar.session.state.policy_lease else "the operator"
        return web.Response(status=503, text=f"waiting for {missing_peer}\n")

    async def handle_serving(request: web.Request) -> web.Response:
        """The readiness probe. A halted pod leaves its Services, so that callers reach the other replicas."""
        halt_decision = sidecar.session.get_halt_decision()
        return (
            web.Response(status=503, text=f"{halt_decision.reason}\n") if halt_decision else web.Response(text="ok\n")
        )

    REGISTRY.register(sidecar.metrics)
    application = web.Application(client_max_size=1024)
    application.add_routes(
        [
            web.get("/ready", handle_ready),
            web.get("/serving", handle_serving),
            web.get("/metrics", make_aiohttp_handler()),
        ]
    )
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, keepalive_timeout=120)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, None, METRICS_PORT).start()
