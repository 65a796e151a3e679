"""The providers' SDKs call scripted servers through a sidecar, which must count what the servers report."""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager

import anthropic
import boto3
import botocore.config
import botocore.exceptions
import httpx2
import openai
import pytest
from google import genai
from jh2.connection import H2Connection
from jh2.events import DataReceived, PingAckReceived

from outgate import events
from outgate.model_usage import ModelUsage
from outgate_sidecar.gate import model_budgets
from outgate_sidecar.http import exchange
from tests.support.model_apis import TEXT, TOKEN_COUNT, ModelApiServer, get_counts
from tests.support.pki import Pki
from tests.support.prerequisites import wait_until
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer

CLAUDE, GPT, GEMINI = "claude-sonnet-4-6", "gpt-5.4", "gemini-2.5-flash"
BEDROCK_CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
MESSAGES = [{"role": "user", "content": "Hello"}]
MESSAGE_CALL = {"model": CLAUDE, "max_tokens": 2000, "messages": MESSAGES}
CONVERSE_CALL = {"modelId": BEDROCK_CLAUDE, "messages": [{"role": "user", "content": [{"text": "Hello"}]}]}
PATHS = [
    *(f"/v1/{path}" for path in ("messages", "messages/count_tokens", "responses", "responses/resp_1")),
    "/v1/chat/completions",
    "/v1/responses/resp_1/cancel",
    *(f"/v1/models/{GEMINI}:{verb}" for verb in ("generateContent", "streamGenerateContent")),
    *(
        f"/model/{BEDROCK_CLAUDE}/{verb}"
        for verb in ("converse", "converse-stream", "invoke", "invoke-with-response-stream")
    ),
]


@asynccontextmanager
async def start_metered_sidecar(directory, pki=None, **spec):
    """Yield a sidecar with every model preset. Its `model` is the server, and `spec` its policy."""
    model = ModelApiServer()
    async with UpstreamServer(pki and pki.create_server_context("models.test")) as upstream:
        upstream.routes |= model.get_routes(*PATHS)
        url = f"{'https' if pki else 'http'}://models.test:{upstream.port}"
        target = {"hosts": [url]} | ({"upstreamCA": {"pem": pki.pem}} if pki else {})
        presets = ("anthropic/v2", "openai/v2", "gemini/v2", "bedrock/v2")
        spec["http"] = [{"name": name.partition("/")[0], "preset": name, **target} for name in presets]
        async with start_sidecar(directory, spec) as proxy:
            proxy.model, proxy.model_url, proxy.spec, proxy.client.base_url = model, url, spec, url
            yield proxy


async def get_usages(proxy) -> list[ModelUsage]:
    await wait_until(lambda: not proxy.sidecar.gate.open_actions)
    return [outcome.usage for outcome in await proxy.get_events(events.Outcome) if outcome.usage]


def create_sdk_calls(proxy, http_client):
    """Return functions that each make one call with an SDK's stock settings, and the call's cost in microdollars."""
    url, options = proxy.model_url, {"api_key": "placeholder", "http_client": http_client}
    claude, gpt = anthropic.Anthropic(base_url=url, **options), openai.OpenAI(base_url=f"{url}/v1", **options)
    gemini = genai.Client(api_key="placeholder", http_options={"base_url": url, "client_args": {"proxy": proxy.url}})
    keys = {"aws_access_key_id": "placeholder", "aws_secret_access_key": "placeholder"}
    config = botocore.config.Config(proxies={"http": proxy.url})
    aws = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys)
    claude_on_aws = anthropic.AnthropicBedrock(
        base_url=url, aws_region="us-east-1", aws_access_key="a", aws_secret_key="b", http_client=http_client
    )
    invoke_call = MESSAGE_CALL | {"model": BEDROCK_CLAUDE}

    def read_chat_stream(**fields):
        return list(gpt.chat.completions.create(model=GPT, messages=MESSAGES, stream=True, **fields))

    return [
        (lambda: claude.messages.create(**MESSAGE_CALL), 4380),
        (lambda: list(claude.messages.create(**MESSAGE_CALL, stream=True)), 4380),
        (lambda: gpt.responses.create(model=GPT, input="Hello"), 4150),
        (lambda: list(gpt.responses.create(model=GPT, input="Hello", stream=True, service_tier="priority")), 8300),
        (lambda: gpt.chat.completions.create(model=GPT, messages=MESSAGES), 4150),
        # This fails if the agent gets a usage event that it did not ask for, and the next if it does not get one.
        (lambda: [chunk.choices[0] for chunk in read_chat_stream()], 4150),
        (lambda: read_chat_stream(stream_options={"include_usage": True})[-1].usage.total_tokens, 4150),
        (lambda: gemini.models.generate_content(model=GEMINI, contents="Hello"), 638),
        (lambda: list(gemini.models.generate_content_stream(model=GEMINI, contents="Hello")), 638),
        (lambda: aws.converse(**CONVERSE_CALL), 4818),
        (lambda: list(aws.converse_stream(**CONVERSE_CALL)["stream"]), 4818),
        (lambda: claude_on_aws.messages.create(**invoke_call), 4818),
        (lambda: list(claude_on_aws.messages.create(**invoke_call, stream=True)), 4818),
    ]


async def test_sdks_are_counted_exactly_and_show_a_refusal_without_retrying(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    async with start_metered_sidecar(tmp_path) as proxy:
        with httpx2.Client(proxy=proxy.url, trust_env=False) as http_client:
            calls = create_sdk_calls(proxy, http_client)
            for call, _ in calls:
                await asyncio.to_thread(call)
            usages = await get_usages(proxy)
            assert [(*get_counts(usage), usage.microdollars, usage.estimated) for usage in usages] == [
                (1000, 600, 200, cost, False) for _, cost in calls
            ]
            assert [usage.reasoning for usage in usages] == [50] * 9 + [0, 0, 50, 50]

            proxy.apply_policy(proxy.spec | {"budget": {"cost": "0"}})
            errors = anthropic.BadRequestError, openai.BadRequestError, genai.errors.ClientError
            for call, _ in calls:
                with pytest.raises((*errors, botocore.exceptions.ClientError), match=r"session's budget of \$0.00"):
                    await asyncio.to_thread(call)
        assert get_samples(proxy, "outgate_decisions_total", reason="budget-spent") == len(calls)
        assert get_samples(proxy, "outgate_model_tokens_total", kind="output") == 200 * len(calls)
        assert get_samples(proxy, "outgate_model_cost_dollars_total", model=CLAUDE) == pytest.approx(0.00876)


def get_samples(proxy, name, **labels) -> float:
    samples = (sample for metric in proxy.sidecar.metrics.collect() for sample in metric.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


async def disconnect_after_first_event(proxy):
    proxy.model.resume.clear()
    connections = proxy.sidecar.listener.connections
    async with proxy.client.stream("POST", "/v1/messages", json=MESSAGE_CALL | {"stream": True}) as response:
        await anext(response.aiter_raw())
    await wait_until(lambda: not connections)


async def test_disconnect_does_not_avoid_the_count(tmp_path, monkeypatch):
    async with start_metered_sidecar(tmp_path) as proxy:
        await disconnect_after_first_event(proxy)
        [usage] = await get_usages(proxy)
        assert (usage.input, usage.estimated) == (1000, True) and 0 < usage.output < 200

        proxy.apply_policy(proxy.spec | {"budget": {"tokens": 10**6}})
        await disconnect_after_first_event(proxy)
        proxy.model.resume.set()
        assert get_counts((await get_usages(proxy))[1]) == (1000, 600, 200)

        monkeypatch.setattr(exchange, "MAX_ABANDONED_CALL_SECONDS", 0)
        await disconnect_after_first_event(proxy)
        assert get_counts((await get_usages(proxy))[2]) == (1000, 600, 2000)
        assert [outcome.fault for outcome in await proxy.get_events(events.Outcome)] == ["agent-gone"] * 3
        assert proxy.sidecar.session.state.get_count("tokens", 0) == TOKEN_COUNT + 3000


@pytest.mark.parametrize("termination", ["reset", "goaway", "abort"])
async def test_http2_disconnect_does_not_avoid_the_count(tmp_path, termination):
    async def receive_until(event_type):
        writer.write(client.data_to_send())
        while not any(isinstance(event, event_type) for event in client.receive_data(await reader.readexactly(1))):
            pass

    async with start_metered_sidecar(tmp_path, Pki(tmp_path / "pki"), budget={"tokens": 10**6}) as proxy:
        proxy.model.resume.clear()
        authority, client = proxy.model_url.removeprefix("https://"), H2Connection()
        reader, writer = await proxy.connect(authority, proxy.create_tls_context("h2"))
        fields = {":method": "POST", ":scheme": "https", ":authority": authority, ":path": "/v1/messages"}
        client.initiate_connection()
        client.send_headers(1, [*fields.items(), ("content-type", "application/json")])
        client.send_data(1, json.dumps(MESSAGE_CALL | {"stream": True}).encode(), end_stream=True)
        await receive_until(DataReceived)
        if termination == "reset":
            client.reset_stream(1)
            client.ping(bytes(8))
            await receive_until(PingAckReceived)
        elif termination == "goaway":
            client.close_connection()
            writer.write(client.data_to_send())
            writer.close()
        else:
            writer.transport.abort()
        await wait_until(lambda: all(context.is_abandoned for context in proxy.sidecar.gate.open_actions))
        proxy.model.resume.set()
        assert [(*get_counts(usage), usage.estimated) for usage in await get_usages(proxy)] == [(1000, 600, 200, False)]
        assert [outcome.fault for outcome in await proxy.get_events(events.Outcome)] == ["agent-gone"]
        assert proxy.sidecar.session.state.get_count("tokens", 0) == TOKEN_COUNT


async def test_chat_stream_cannot_leave_out_its_usage(tmp_path):
    call = {"model": GPT, "messages": MESSAGES, "stream": True}
    async with start_metered_sidecar(tmp_path) as proxy:
        for options in (None, {"include_usage": False, "include_obfuscation": False}):
            response = await proxy.client.post("/v1/chat/completions", json=call | {"stream_options": options})
            assert response.text.count(json.dumps(TEXT)) == 8 and "prompt_tokens" not in response.text
        assert proxy.model.bodies[-1]["stream_options"] == {"include_usage": True, "include_obfuscation": False}
        headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
        await proxy.client.post(
            "/v1/chat/completions", content=gzip.compress(json.dumps(call).encode()), headers=headers
        )
        assert [get_counts(usage) for usage in await get_usages(proxy)] == [(1000, 600, 200)] * 3


async def test_only_billed_calls_spend_and_an_invented_model_is_no_label(tmp_path):
    async with start_metered_sidecar(tmp_path, budget={"tokens": 1}) as proxy:
        assert (await proxy.client.post("/v1/messages/count_tokens", json=MESSAGE_CALL)).status_code == 200
        proxy.model.status = 529
        assert (await proxy.client.post("/v1/messages", json=MESSAGE_CALL)).status_code == 529
        proxy.model.status = 200
        call = MESSAGE_CALL | {"model": "invented"}
        assert [(await proxy.client.post("/v1/messages", json=call)).status_code for _ in range(2)] == [200, 400]
        assert (await proxy.client.post("/v1/messages/count_tokens", json=MESSAGE_CALL)).status_code == 200
        assert [(usage.model, usage.microdollars) for usage in await get_usages(proxy)] == [("invented", None)]
        assert get_samples(proxy, "outgate_model_calls_total", model="other") == 1


async def test_background_call_stays_reserved_until_a_poll_reports_its_usage(tmp_path, monkeypatch):
    monkeypatch.setattr(model_budgets, "MAX_RESERVATION_WAIT_SECONDS", 0)
    call = {"model": GPT, "input": "Hello", "background": True}
    async with start_metered_sidecar(tmp_path, budget={"tokens": 10_000}) as proxy:
        assert [(await proxy.client.post("/v1/responses", json=call)).status_code for _ in range(2)] == [200, 429]
        for _ in range(2):
            await proxy.client.get("/v1/responses/resp_1")
        assert [get_counts(usage) for usage in await get_usages(proxy)] == [(1000, 600, 200)]
        assert (await proxy.client.post("/v1/responses", json=call)).status_code == 200
        assert get_samples(proxy, "outgate_model_budget_used_ratio") == pytest.approx(0.12)
        await proxy.client.post("/v1/responses/resp_1/cancel")
        assert (await get_usages(proxy))[1].estimated
        assert (await proxy.client.post("/v1/responses", json=call)).status_code == 400


async def test_parallel_calls_of_one_session_pass_its_budget_by_less_than_one_call(tmp_path):
    async with start_metered_sidecar(tmp_path, budget={"tokens": 10 * TOKEN_COUNT - 1}) as proxy:
        await asyncio.gather(*(proxy.client.post("/v1/messages", json=MESSAGE_CALL) for _ in range(25)))
        assert len(proxy.model.bodies) == 10


async def test_call_that_a_crash_interrupts_is_charged_its_reservation(tmp_path):
    async with start_metered_sidecar(tmp_path, budget={"tokens": 2000}) as proxy:
        await disconnect_after_first_event(proxy)
        spending_files = {path: path.read_bytes() for path in (tmp_path / "sidecar").glob("spent.*")}
        await proxy.stop()
        for path, content in spending_files.items():
            path.write_bytes(content)
        await proxy.start(proxy.spec)
        response = await proxy.client.post(f"{proxy.model_url}/v1/messages", json=MESSAGE_CALL)
        assert response.headers["Outgate-Reason"] == "budget-spent"
