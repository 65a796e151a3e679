"""The HTTP relay on fake transports, so that a test chooses every byte and the order of every event.

The gate, the session and the pool's bookkeeping are real. Only sockets and the review service are absent.
"""

import asyncio
import dataclasses
import math
from functools import partial
from pathlib import Path

import msgspec

from outgate import events
from outgate.loader.documents import load_spec
from outgate.pod import ServiceEndpoint, SidecarSettings
from outgate_cli.local_deployment import build_local_envelope
from outgate_sidecar.credentials.backend_factories import create_file_backend
from outgate_sidecar.http.h1_agent import Http1Agent
from outgate_sidecar.http.h1_upstream import Http1Upstream
from outgate_sidecar.http.h2_agent import Http2Agent
from outgate_sidecar.http.h2_upstream import Http2Upstream
from outgate_sidecar.http.pool import ConnectionPool
from outgate_sidecar.http.quotas import BufferQuotas
from outgate_sidecar.http.requests import ConnectionTarget
from outgate_sidecar.sidecar import Sidecar

COMMON_FIELDS = {"hosts": ["api.test"], "methods": ["*"], "class": "read"}
RULES = [
    {"name": "inspected", "paths": ["/inspected/**"], "when": "body.ok == true", **COMMON_FIELDS},
    {"name": "socket", "paths": ["/socket"], "upgrade": True, "hosts": ["api.test"], "class": "read"},
    {"name": "open", "paths": ["/open/**"], **COMMON_FIELDS},
]
ENVELOPE = build_local_envelope(load_spec({"http": RULES}).spec)


class FakeTransport(asyncio.Transport):
    """Follows asyncio's contract: nothing is received while paused or closing, and `connection_lost` is deferred."""

    def __init__(self, protocol, on_write=lambda transport, data: None):
        super().__init__()
        self.protocol, self._on_write = protocol, on_write
        self.written = b""
        self.reading = self.writable = True
        self.closed_by = None
        self._read_offset = 0
        protocol.connection_made(self)

    def write(self, data):
        assert self.closed_by is None
        self.written += data
        self._on_write(self, data)

    def is_closing(self):
        return self.closed_by is not None

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def close(self, closed_by="close", error=None):
        if self.closed_by is None:
            self.closed_by = closed_by
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, error)

    def abort(self):
        self.close("abort")

    # The peer's side.

    def read(self):
        """Return what was written since the last call."""
        data, self._read_offset = self.written[self._read_offset :], len(self.written)
        return data

    def receive(self, data):
        """Return False, and deliver nothing, if the relay is not reading."""
        if not self.reading or self.is_closing():
            return False
        self.protocol.data_received(data)
        return True

    def receive_eof(self):
        if not self.is_closing():
            self.protocol.eof_received()
            self.close("peer")

    def receive_reset(self):
        self.close("peer", ConnectionResetError())

    def set_writable(self, writable):
        if writable != self.writable and not self.is_closing():
            self.writable = writable
            (self.protocol.resume_writing if writable else self.protocol.pause_writing)()


class FakePool(ConnectionPool):
    """Each connection that it opens is appended to `transports`. Clear `dial_permitted` to delay them."""

    def __init__(self, on_write):
        super().__init__(None, None, None)
        self.transports = []
        self.dial_permitted = asyncio.Event()
        self.dial_permitted.set()
        self._on_write = on_write

    async def _open_connection(self, route, entry, ca_of=None):
        await self.dial_permitted.wait()
        protocol = Http2Upstream() if route.http2 else Http1Upstream(partial(self._release, route))
        self.transports.append(FakeTransport(protocol, self._on_write))
        if not route.http2:
            return protocol
        entry.shared.append(protocol)
        return protocol.create_stream()


def create_sidecar(directory: Path) -> Sidecar:
    """Return a sidecar that is not running, and whose events are not written to its journal."""
    settings = SidecarSettings(
        policy="test",
        state_dir=f"{directory}/state",
        trust_dir=f"{directory}/trust",
        review=ServiceEndpoint("http://127.0.0.1:1", ""),
    )
    sidecar = Sidecar(settings, create_file_backend(b"{}"))
    journal = sidecar.session.journal

    def count_event(event):
        journal.seq += 1
        return journal.seq

    journal.append = count_event
    sidecar.session.renew_lease(events.Leased(session=math.inf))
    return sidecar


class RelayHarness:
    """`intents` has each `Intent` by its record number, and `outcomes` each `Outcome` in order."""

    def __init__(self, sidecar, on_upstream_write=lambda transport, data: None):
        self.sidecar = sidecar
        self.pool = FakePool(on_upstream_write)
        self.upstreams = self.pool.transports
        self.quotas = BufferQuotas(sidecar.http_services.quotas.spool_directory)
        self.services = dataclasses.replace(sidecar.http_services, pool=self.pool, quotas=self.quotas)
        self.agents, self.intents, self.outcomes = [], {}, []
        self.set_locked(False)
        sidecar.session.listeners[:] = [self._collect_event]

    def _collect_event(self, event):
        if isinstance(event, events.Intent):
            self.intents[self.sidecar.session.journal.seq] = event
        elif isinstance(event, events.Outcome):
            self.outcomes.append(event)

    def set_locked(self, locked):
        self.sidecar.feed.apply_envelope(msgspec.structs.replace(ENVELOPE, locked=locked))

    def connect_agent(self, *, http2=False):
        protocol = (Http2Agent if http2 else Http1Agent)(
            self.services, ConnectionTarget("https", "api.test", 443), lambda: None
        )
        self.agents.append(FakeTransport(protocol))
        return self.agents[-1]

    def get_results(self):
        return [(outcome.status, outcome.fault) for outcome in self.outcomes]

    async def close(self):
        """Disconnect every agent, and assert the invariants that hold after any sequence of events."""
        for transport in self.agents:
            transport.receive_reset()
        await run_until_idle()
        assert sorted(outcome.intent for outcome in self.outcomes) == sorted(self.intents)
        assert not self.sidecar.gate.open_actions
        for quota in (self.quotas.buffers, self.quotas.memory, self.quotas.disk):
            assert quota._remaining_bytes == quota._total_bytes


async def run_until_idle():
    """Run enough iterations of the event loop for every callback that an event has scheduled."""
    for _ in range(12):
        await asyncio.sleep(0)
