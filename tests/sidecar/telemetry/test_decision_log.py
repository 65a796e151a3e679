import json
import os
from contextlib import suppress

import pytest
from aiohttp import web
from google.protobuf import json_format
from msgspec.structs import replace
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from outgate import events
from outgate.pod import OtlpEndpoint
from outgate.reasons import Reason
from outgate_sidecar.telemetry import otlp, sinks
from outgate_sidecar.telemetry.decision_log import log_decisions
from tests.support.prerequisites import wait_until
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer


@pytest.fixture
async def deployment(tmp_path):
    async with UpstreamServer() as upstream:
        url = f"http://127.0.0.1:{upstream.port}"
        approval_rule = {"name": "asks", "hosts": [url], "methods": ["PUT"], "class": "write", "effect": "approve"}
        spec = {"http": [{"name": "reads", "hosts": [url]}, approval_rule], "approvals": {"hold": "1ms"}}
        async with start_sidecar(tmp_path, spec) as proxy:
            yield proxy, upstream, url


def log_to_descriptor(descriptor, proxy, **settings):
    sidecar = proxy.sidecar
    return log_decisions(sidecar.session, sidecar.metrics, replace(sidecar.settings, **settings), descriptor)


def get_unlogged_count(proxy):
    [metric] = [metric for metric in proxy.sidecar.metrics.collect() if metric.name == "outgate_unlogged_decisions"]
    return metric.samples[0].value


async def test_each_decision_is_one_line_with_its_record_seq(deployment, tmp_path):
    proxy, _, url = deployment
    with (tmp_path / "stdout").open("wb") as stdout:
        async with log_to_descriptor(stdout.fileno(), proxy):
            for method in ("GET", "POST", "PUT"):
                await proxy.client.request(method, f"{url}/a?token=hunter2")
            proxy.sidecar.session.record_with_retry(events.Refused("ssh a@b \x9b2J\u202e\n", Reason.NO_RULE, "private"))
    text = (tmp_path / "stdout").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert [(line["decision"], line.get("rule"), line.get("reason")) for line in lines] == [
        ("allowed", "reads", None),
        ("refused", None, "no-rule"),
        ("held", "asks", None),
        ("refused", "asks", "approval-pending"),
        ("refused", None, "no-rule"),
    ]
    assert text.isascii() and "hunter2" not in text and "private" not in text
    stored = await proxy.get_events()
    assert [stored[line["seq"] - 1].target for line in lines[:4]] == [line["target"] for line in lines[:4]]
    assert {line["session"] for line in lines} == {proxy.sidecar.session.id}


async def test_stalled_reader_drops_lines_without_blocking_actions(deployment, monkeypatch):
    proxy, _, url = deployment
    monkeypatch.setattr(sinks, "MAX_UNWRITTEN_BYTES", 1000)
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(read_descriptor, False)
    output = bytearray()

    def read_all():
        with suppress(BlockingIOError):
            output.extend(os.read(read_descriptor, 2**20))
        return output.count(b"\n") + get_unlogged_count(proxy) == sent_count

    async with log_to_descriptor(write_descriptor, proxy):
        sent_count = 0
        while not get_unlogged_count(proxy):
            assert (await proxy.client.get(f"{url}/{'a/' * 1500}")).status_code == 200
            sent_count += 1
            assert sent_count < 2000
        await wait_until(read_all)
    assert {json.loads(line)["decision"] for line in output.splitlines()} == {"allowed"}
    os.close(read_descriptor)
    os.close(write_descriptor)


async def test_collector_gets_valid_otlp_and_only_retryable_failures_are_retried(deployment, tmp_path, monkeypatch):
    proxy, collector, url = deployment
    monkeypatch.setattr(otlp, "EXPORT_INTERVAL_SECONDS", 0.01)
    statuses, requests = [400, 503, 200], []

    async def handle_export(request):
        assert request.content_type == "application/json"
        requests.append(json_format.Parse(await request.read(), ExportLogsServiceRequest()))
        return web.json_response({}, status=statuses.pop(0) if statuses else 200)

    collector.routes["/v1/logs"] = handle_export
    with (tmp_path / "stdout").open("wb") as stdout:
        async with log_to_descriptor(stdout.fileno(), proxy, otlp=OtlpEndpoint(url)):
            await proxy.client.get(f"{url}/lost")
            await wait_until(lambda: get_unlogged_count(proxy) == 1)
            await proxy.client.get(f"{url}/kept")
            await wait_until(lambda: not statuses)
    records = [record for request in requests for record in request.resource_logs[0].scope_logs[0].log_records]
    # Shutting down before the last response has been read sends that batch once more.
    assert [record.body.string_value.rpartition("/")[2] for record in records[:3]] == ["lost", "kept", "kept"]
    assert {record.event_name for record in records} == {"outgate.decision"}
    fields = {attribute.key: attribute.value.string_value for attribute in records[-1].attributes}
    assert (fields["outgate.decision"], fields["outgate.rule"], fields["outgate.class"]) == ("allowed", "reads", "read")


async def test_unavailable_collector_drops_lines_over_the_queue_limit(deployment, tmp_path, monkeypatch):
    proxy, collector, url = deployment
    monkeypatch.setattr(otlp, "MAX_QUEUED_LINES", 3)

    async def handle_unavailable(_):
        return web.Response(status=503)

    collector.routes["/v1/logs"] = handle_unavailable
    with (tmp_path / "stdout").open("wb") as stdout:
        async with log_to_descriptor(stdout.fileno(), proxy, otlp=OtlpEndpoint(url)):
            assert [(await proxy.client.get(url)).status_code for _ in range(5)] == [200] * 5
            await wait_until(lambda: get_unlogged_count(proxy) == 2)
