"""Clients that need a credential, under capture, with the secret in a real Vault."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
import pytest_asyncio
from aiohttp import web

from tests.support.aws import KEYS, verify_signature
from tests.support.credentials import generate_unique_name, grant_vault_access
from tests.support.pod import run_pod
from tests.support.prerequisites import require_program
from tests.support.sshd import USER, get_shared_sshd

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODEL_KEY = "sk-real-0123456789abcdef"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pod(vault, kubernetes):
    name, sshd = generate_unique_name(), get_shared_sshd()
    vault.put_secret(name, model=MODEL_KEY, cluster=kubernetes.token, private_key=sshd.secrets["key"], **KEYS)

    def build_credential(credential_name, key=None, **fields):
        return {
            "name": credential_name,
            "vault": {"mount": "kv", "path": name, **({"key": key} if key else {})},
            **fields,
        }

    model = {"methods": ["POST"], "class": "read"}
    spec = {
        "serviceAccounts": [name],
        "vault": {"role": name},
        "credentials": [
            build_credential("openai", "model", inject={"bearer": {}}, env="OPENAI_API_KEY"),
            build_credential(
                *("anthropic", "model"),
                inject={"header": {"name": "x-api-key"}},
                env="ANTHROPIC_API_KEY",
                placeholder="sk-ant-x",
            ),
            build_credential("cluster", "cluster", inject={"bearer": {}}),
            build_credential("aws", inject={"aws": {"region": "eu-west-1", "service": "s3"}}),
            build_credential("key"),
        ],
        "http": [
            {"name": "openai", "hosts": ["openai.test"], "credential": "openai", **model},
            {"name": "anthropic", "hosts": ["anthropic.test"], "credential": "anthropic", **model},
            {"name": "s3", "hosts": ["s3.test:9000"], "methods": ["PUT"], "class": "write", "credential": "aws"},
            {
                "name": "cluster",
                "hosts": ["cluster.test:6443"],
                "credential": "cluster",
                "kubernetes": {"resources": ["serviceaccounts"], "namespaces": ["default"]},
                "upstreamCA": {"pem": kubernetes.pki.pem},
            },
        ],
        "ssh": [sshd.build_rule(hosts=["box.test"], commands=["echo *"])],
    }
    grant_vault_access(vault, spec)
    async with run_pod(spec, vault=kubernetes.create_vault_link(vault, name)) as pod:
        await pod.external.forward(22, sshd.port)
        yield pod
        assert " ERROR " not in pod.log.read_text()


def encode_event(event_type, **fields):
    return f"event: {event_type}\ndata: {json.dumps({'type': event_type, **fields})}\n\n"


def build_anthropic_events(first, second):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "a", "type": "message", "role": "assistant", "model": "any", "content": [], "usage": usage}
    first, second = (
        encode_event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
        for text in (first, second)
    )
    start = encode_event("message_start", message=message)
    start += encode_event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    return start + first, second + encode_event("content_block_stop", index=0) + encode_event("message_stop")


def build_openai_events(first, second):
    chunk = {"id": "a", "object": "chat.completion.chunk", "created": 0, "model": "any"}
    first, second = (
        f"data: {json.dumps(chunk | {'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n"
        for text in (first, second)
    )
    return first, second + "data: [DONE]\n\n"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def model(pod):
    """A queue of the responses that are open, each with its request and an event that ends it."""
    calls = asyncio.Queue()

    async def handle(request):
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        calls.put_nowait((request, response, finished_event := asyncio.Event()))
        await finished_event.wait()
        return response

    await pod.external.serve(443, handle, pod.pki.create_server_context("openai.test", "anthropic.test"))
    return calls


@pytest.mark.parametrize(
    ("sdk", "build_events", "path", "header", "value"),
    [
        ("openai", build_openai_events, "/v1/chat/completions", "Authorization", f"Bearer {MODEL_KEY}"),
        ("anthropic", build_anthropic_events, "/v1/messages", "X-Api-Key", MODEL_KEY),
    ],
    ids=["openai", "anthropic"],
)
async def test_a_model_sdk_streams_with_a_placeholder_for_its_key(pod, model, sdk, build_events, path, header, value):
    env = {"OPENAI_BASE_URL": "https://openai.test/v1", "ANTHROPIC_BASE_URL": "https://anthropic.test"}
    agent = await pod.spawn(sys.executable, Path(__file__).with_name("programs") / "stream.py", sdk, env=env)
    request, response, finished_event = await asyncio.wait_for(model.get(), 60)
    assert (request.path, request.headers[header]) == (path, value)
    first, second = build_events("Hello", MODEL_KEY)
    await response.write(first.encode())
    assert await agent.stdout.readline() == b"Hello\n"
    await response.write(second.encode())
    finished_event.set()
    stdout, stderr = await agent.communicate()
    assert (agent.returncode, stdout) == (0, b"*" * len(MODEL_KEY) + b"\n"), stderr


async def test_configured_placeholder_overrides_pod_variable(pod):
    variables = (await pod.check_output("env", env={"ANTHROPIC_API_KEY": "the-pods-own"})).splitlines()
    assert {"ANTHROPIC_API_KEY=sk-ant-x", "OPENAI_API_KEY=outgate-placeholder"} <= set(variables)
    assert not any(MODEL_KEY in variable for variable in variables)


async def test_the_aws_cli_uploads_with_placeholder_keys_to_a_server_that_verifies(pod):
    objects = {}

    async def handle(request):
        if request.headers.get("Expect"):
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = await request.read()
        verify_signature(
            "s3", request.method, request.raw_path, {k.lower(): v for k, v in request.headers.items()}, body
        )
        objects[request.path] = body
        return web.Response()

    await pod.external.serve(9000, handle, pod.pki.create_server_context("s3.test"))
    require_program("aws")
    endpoint_options = ("--region=eu-west-1", "--endpoint-url=https://s3.test:9000")
    await pod.check_output("aws", *endpoint_options, "s3", "cp", "-", "s3://bucket/a b/x@2.png", input="picture")
    assert objects == {"/bucket/a b/x@2.png": b"picture"}


async def test_kubectl_gets_and_watches_what_its_rule_names_and_nothing_else(pod, kubernetes):
    # The API server's certificate covers only loopback, so a TLS proxy presents one for cluster.test.
    server_context = kubernetes.pki.create_server_context("cluster.test")
    await pod.external.forward(6443, kubernetes.address, tls=(server_context, kubernetes.pki.create_client_context()))
    kubectl = (require_program("kubectl"), "--server=https://cluster.test:6443", "--token=placeholder")
    watch = await pod.spawn(*kubectl, "get", "serviceaccounts", "--watch", "--output=name")
    assert b"serviceaccount/" in (await watch.stdout.readline() or await watch.stderr.read())
    kubernetes.issue_jwt(name := generate_unique_name())
    await watch.stdout.readuntil(f"serviceaccount/{name}\n".encode())

    for arguments in (("get", "secrets"), ("get", "serviceaccounts", "-n", "kube-system"), ("delete", "sa", name)):
        result = await pod.run(*kubectl, *arguments)
        assert result.status == 1 and "(Forbidden): Outgate: No rule permits" in result.stderr
    assert name in await pod.check_output(*kubectl, "get", "serviceaccount", name)


async def test_ssh_and_the_ssh_tool_work_from_a_sidecar_whose_uid_has_no_name(pod):
    known_hosts_option = f"-oGlobalKnownHostsFile={pod.trust}/ssh_known_hosts"
    assert (
        await pod.check_output(require_program("ssh"), "-F/dev/null", known_hosts_option, f"{USER}@box.test", "echo hi")
        == "hi\n"
    )
    source = f"""if True:
        import asyncio, mcp
        async def main():
            async with mcp.Client("http://outgate.internal/mcp") as client:
                arguments = dict(host="box.test", user="{USER}", command="echo hi")
                print((await client.call_tool("ssh_exec", arguments)).content[0].text)
        asyncio.run(main())
    """
    assert json.loads(await pod.check_output(sys.executable, "-c", source))["stdout"] == "hi\n"
