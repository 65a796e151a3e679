"""The decision log: one JSON line for each decision, written to stdout and optionally to an OTLP collector.

It is a copy for log pipelines, not evidence. It never blocks an action, so when a buffer is full it drops lines and
counts them. It contains only the fields of `DecisionLine`, whatever else the record has.

Reference: Records / The decision log

Each line is a JSON object with `time`, `session`, `seq` (the record's number), `policy`, `policy_hash`, `decision`
(`allowed`, `held` or `refused`), `target`, `rule`, `class` and `credential`. A refusal has its `reason`, and a summary
of refusals its `count`. Over OTLP the same fields are named `outgate.*`. A slow reader never delays an action: lines
are dropped, and counted in `outgate_unlogged_decisions`.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from time import time
from typing import Any

from outgate import events
from outgate.pod import SidecarSettings
from outgate_sidecar.session.session import Session
from outgate_sidecar.telemetry.metrics import Metrics
from outgate_sidecar.telemetry.sinks import DecisionLine, DecisionSink, DescriptorSink

BATCH_SECONDS = 0.05

_DecisionEvent = events.Intent | events.Refused | events.Held
_DECISION_EVENT_TYPES = frozenset({events.Intent, events.Refused, events.Held})


class DecisionLog:
    def __init__(self, session: Session, policy: str, sinks: Sequence[DecisionSink]) -> None:
        self._session = session
        self._policy = policy
        self._sinks = sinks
        self._pending: list[tuple[Any, int, float]] = []

    def handle_event(self, event: events.Event) -> None:
        if type(event) in _DECISION_EVENT_TYPES:
            if not self._pending:
                asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
            self._pending.append((event, self._session.journal.seq, time()))

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        lines = [
            DecisionLine(
                datetime.fromtimestamp(timestamp, UTC),
                self._session.id,
                seq,
                self._policy,
                event.policy_hash,
                *_get_line_fields(event),
            )
            for event, seq, timestamp in pending
        ]
        for sink in self._sinks if lines else ():
            sink.write_lines(lines)


def _get_line_fields(event: _DecisionEvent) -> tuple[Any, ...]:
    """Return the positional fields of `DecisionLine`, starting at `decision`."""
    if isinstance(event, events.Intent):
        return "allowed", event.target, event.rule, event.approval, event.class_, event.credential
    if isinstance(event, events.Held):
        return "held", event.target, event.rule, event.approval
    return "refused", event.target, event.rule, None, None, None, event.reason, event.count


@asynccontextmanager
async def log_decisions(
    session: Session, metrics: Metrics, settings: SidecarSettings, descriptor: int = 1
) -> AsyncIterator[None]:
    """Enter this before the sidecar runs, so that the last decisions are written after it has stopped."""
    async with AsyncExitStack() as stack:
        stdout_sink = DescriptorSink(descriptor)
        stack.push_async_callback(stdout_sink.drain)
        sinks: list[DecisionSink] = [stdout_sink]
        if settings.otlp:
            from outgate_sidecar.telemetry.otlp import open_exporter

            sinks.append(await stack.enter_async_context(open_exporter(settings.otlp)))
        log = DecisionLog(session, settings.policy, sinks)
        stack.callback(log.flush)
        session.listeners.append(log.handle_event)
        stack.callback(session.listeners.remove, log.handle_event)
        metrics.add_gauge("unlogged_decisions", lambda: sum(sink.dropped_count for sink in sinks))
        yield
