"""Sends the decision log to an OpenTelemetry collector, as OTLP/HTTP logs in its JSON encoding."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import aiohttp
import msgspec

from outgate import __version__
from outgate.escaping import escape_control_characters
from outgate.pod import OtlpEndpoint
from outgate.tls import create_client_context
from outgate_sidecar.event_loop import supervise_task
from outgate_sidecar.telemetry.sinks import DecisionLine

log = logging.getLogger(__name__)

EXPORT_INTERVAL_SECONDS = 1.0
MAX_QUEUED_LINES = 8192
"""Limit: Decision log lines queued for the OTLP collector. Beyond it, lines are dropped and counted."""
_LINES_PER_REQUEST = 512
_MAX_BACKOFF_SECONDS = 30.0
# OTLP 1.x, "Retryable Response Codes". After any other failure the data must be dropped.
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_INFO, _WARN = (9, "INFO"), (13, "WARN")


class OtlpExporter:
    def __init__(self, http: aiohttp.ClientSession, settings: OtlpEndpoint) -> None:
        self.dropped_count = 0
        self._http = http
        self._url = settings.url.rstrip("/").removesuffix("/v1/logs") + "/v1/logs"
        self._ssl_context = create_client_context(ca_pem=settings.ca)
        self._queue: list[DecisionLine] = []
        self._last_failure = ""

    def write_lines(self, lines: Sequence[DecisionLine]) -> None:
        accepted = lines[: MAX_QUEUED_LINES - len(self._queue)]
        self._queue += accepted
        self.dropped_count += len(lines) - len(accepted)

    async def run(self) -> None:
        delay = EXPORT_INTERVAL_SECONDS
        while True:
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = EXPORT_INTERVAL_SECONDS if await self.send_queued() else min(_MAX_BACKOFF_SECONDS, 2 * delay)

    async def send_queued(self) -> bool:
        """Send every queued line. Return False if a retryable failure leaves some in the queue."""
        while lines := self._queue[:_LINES_PER_REQUEST]:
            body = aiohttp.BytesPayload(_encode_request(lines), content_type="application/json")
            try:
                async with self._http.post(
                    self._url, data=body, ssl=self._ssl_context, allow_redirects=False
                ) as response:
                    status = response.status
            except (aiohttp.ClientError, OSError) as error:
                self._log_failure(str(error) or "timed out")
                return False
            self._log_failure("" if 200 <= status < 300 else f"status {status}")
            if status in _RETRYABLE_STATUSES:
                return False
            self.dropped_count += len(lines) if status >= 300 else 0
            del self._queue[: len(lines)]
        return True

    def _log_failure(self, error: str) -> None:
        if error not in ("", self._last_failure):
            log.warning("cannot send to the OTLP collector: %s", error)
        self._last_failure = error


@asynccontextmanager
async def open_exporter(settings: OtlpEndpoint) -> AsyncIterator[OtlpExporter]:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as http:
        exporter = OtlpExporter(http, settings)
        task = asyncio.create_task(supervise_task(exporter.run))
        try:
            yield exporter
        finally:
            task.cancel()
            await asyncio.wait([task])
            with suppress(TimeoutError):
                await asyncio.wait_for(exporter.send_queued(), 1)


def _encode_request(lines: Sequence[DecisionLine]) -> bytes:
    resource = {"attributes": _create_attributes({"service.name": "outgate-sidecar", "service.version": __version__})}
    scope_logs = {"scope": {"name": "outgate"}, "logRecords": [_create_log_record(line) for line in lines]}
    return msgspec.json.encode({"resourceLogs": [{"resource": resource, "scopeLogs": [scope_logs]}]})


def _create_log_record(line: DecisionLine) -> dict[str, object]:
    fields = msgspec.to_builtins(line)
    number, text = _INFO if line.decision == "allowed" else _WARN
    return {
        "timeUnixNano": f"{round(line.time.timestamp() * 1e6)}000",
        "severityNumber": number,
        "severityText": text,
        "eventName": "outgate.decision",
        "body": {"stringValue": escape_control_characters(f"{line.decision} {line.target}")},
        "attributes": _create_attributes(
            {f"outgate.{name}": value for name, value in fields.items() if name != "time"}
        ),
    }


def _create_attributes(fields: Mapping[str, str | int]) -> list[dict[str, object]]:
    return [
        {
            "key": key,
            "value": {"intValue": str(value)}
            if isinstance(value, int)
            else {"stringValue": escape_control_characters(value)},
        }
        for key, value in fields.items()
    ]
