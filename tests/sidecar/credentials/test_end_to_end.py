"""Credentials through a complete sidecar, with real clients."""

import asyncio
import base64
import ssl
import sys
import zlib
from contextlib import AsyncExitStack

import asyncpg
import httpx
import pytest
from aiohttp import BasicAuth, web

from tests.support import aws
from tests.support.credentials import (
    build_credential_spec,
    create_pod_backend,
    create_root_backend,
    get_secret_path,
    grant_vault_access,
)
from tests.support.pki import Pki
from tests.support.prerequisites import wait_until
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer


@pytest.fixture
def pki(tmp_path):
    return Pki(tmp_path / "pki")


@pytest.fixture
async def upstream(pki):
    async with UpstreamServer(pki.create_server_context("api.test", "id.test")) as server:
        server.url = f"https://api.test:{server.port}"
        yield server


@pytest.fixture
async def start(tmp_path, pki):
    async with AsyncExitStack() as stack:

        async def start_with_spec(spec, port, **options):
            rule_fields = {
                "hosts": [f"api.test:{port}"],
                "methods": ["*"],
                "class": "write",
                "upstreamCA": {"pem": pki.pem},
            }
            spec["http"][0] |= rule_fields
            return await stack.enter_async_context(start_sidecar(tmp_path / "run", spec, **options))

        yield start_with_spec


async def test_seal_aborts_streams_and_returns_503_until_unsealed(vault, kubernetes, upstream, start):
    async def stream_forever(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await asyncio.Event().wait()

    upstream.routes["/stream"] = stream_forever
    spec = build_credential_spec()
    vault.put_secret(get_secret_path(spec), token="from-vault")
    grant_vault_access(vault, spec)
    proxy = await start(spec, upstream.port, backend=create_pod_backend(vault, kubernetes, spec))
    async with proxy.client.stream("GET", f"{upstream.url}/stream", headers={"authorization": "Bearer mine"}) as stream:
        with vault.sealed():
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                await stream.aread()
            refused_response = await proxy.client.get(upstream.url)
    assert (refused_response.status_code, refused_response.headers["outgate-reason"]) == (503, "credential-unavailable")
    assert [request.headers.getall("authorization") for request in upstream.requests] == [["Bearer from-vault"]]

    async def has_recovered():
        return (await proxy.client.get(upstream.url)).is_success

    await wait_until(has_recovered)


async def test_a_secret_in_the_query_reaches_the_upstream_and_no_response_or_record(upstream, start):
    async def echo(request):
        return web.Response(text=request.raw_path, headers={"link": f"<{request.raw_path}>"})

    upstream.routes["/echo"] = echo
    proxy = await start(
        build_credential_spec({"query": {"name": "appid"}}), upstream.port, secrets={"api": "unique/word+1"}
    )
    response = await proxy.client.get(f"{upstream.url}/echo?q=1&appid=mine")
    assert upstream.requests[0].target == "/echo?appid=unique%2Fword%2B1&q=1"
    assert response.text.startswith("/echo?appid=****")
    assert "unique" not in response.text + response.headers["link"] + repr(await proxy.get_events())


async def test_a_client_certificate_is_presented_only_on_its_own_rule(pki, start, tmp_path):
    client_pki = Pki(tmp_path / "callers")
    context = pki.create_server_context("api.test")
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(client_pki.file)

    async def echo_peer_name(request):
        return web.Response(text=request.transport.get_extra_info("peercert")["subjectAltName"][0][1])

    pair = client_pki.issue_certificate("agent.test").read_text()
    async with UpstreamServer(context) as server:
        server.routes["/who"] = echo_peer_name
        spec = build_credential_spec({"clientCertificate": {}}, key=None)
        spec["http"][0]["paths"] = ["/who"]
        spec["http"].append({"name": "plain", "hosts": [f"api.test:{server.port}"], "upstreamCA": {"pem": pki.pem}})
        proxy = await start(spec, server.port, secrets={"api": {"certificate": pair, "private_key": pair}})
        assert (await proxy.client.get(f"https://api.test:{server.port}/who")).text == "agent.test"
        assert (await proxy.client.get(f"https://api.test:{server.port}/other")).status_code == 502
        assert len(server.requests) == 1


async def test_a_token_endpoint_is_reached_by_the_sidecar_and_not_by_the_agent(upstream, start):
    async def issue_token(request):
        assert BasicAuth.decode(request.headers["authorization"])[:2] == ("agent", "client-secret")
        assert dict(await request.post()) == {"grant_type": "client_credentials"}
        return web.json_response({"access_token": "issued-token", "token_type": "bearer"})

    upstream.routes["/token"] = issue_token
    url = f"https://id.test:{upstream.port}/token"
    spec = build_credential_spec({"oauth2": {"tokenUrl": url, "clientId": "agent"}})
    proxy = await start(spec, upstream.port, secrets={"api": "client-secret"})
    assert (await proxy.client.get(upstream.url)).text == "ok"
    assert upstream.requests[-1].headers["authorization"] == "Bearer issued-token"
    assert (await proxy.client.post(url)).status_code == 403


BOTO3 = """
import boto3, sys
where = dict(endpoint_url=sys.argv[1], region_name="us-east-1")
s3 = boto3.client("s3", **where)
for key in "a b", "x@2.png", "é/+=%":
    s3.put_object(Bucket="bucket", Key=key, Body=key.encode() * 50_000, Metadata={"note": "two  spaces"})
    assert s3.get_object(Bucket="bucket", Key=key)["Body"].read() == key.encode() * 50_000
boto3.client("bedrock-runtime", **where).invoke_model(modelId="maker.model-v1:0", body=b"{}")
print(s3.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "a b"}))
"""


def decode_aws_chunked(body):
    """The content of an aws-chunked body, checked against its trailer."""
    content = b""
    while True:
        line, _, body = body.partition(b"\r\n")
        if not (size := int(line, 16)):
            assert body.strip() == b"x-amz-checksum-crc32:" + base64.b64encode(zlib.crc32(content).to_bytes(4))
            return content
        content, body = content + body[:size], body[size + 2 :]


async def test_boto3_with_placeholder_keys_satisfies_a_server_that_verifies(
    vault, pki, credential_env, start, tmp_path
):
    objects = {}

    async def handle_signed_request(request):
        body = await request.read()
        headers = {name.lower(): value for name, value in request.headers.items()}
        service = "bedrock" if request.path.startswith("/model/") else "s3"
        aws.verify_signature(service, request.method, request.raw_path, headers, body)
        if request.method == "PUT":
            assert headers["content-encoding"] == "aws-chunked"
            body = decode_aws_chunked(body)
        if request.method != "GET":
            objects[request.path] = body
        return web.Response(body=objects[request.path] if request.method == "GET" else b"")

    port = (await credential_env.start_server(handle_signed_request, pki.create_server_context("api.test"))).rpartition(
        ":"
    )[2]
    spec = build_credential_spec({"aws": {"service": "s3", "region": "eu-west-1"}}, key=None)
    vault.put_secret(get_secret_path(spec), **aws.KEYS)
    models = {"name": "models", "inject": {"aws": {"service": "bedrock", "region": "eu-west-1"}}}
    spec["credentials"].append(spec["credentials"][0] | models)
    spec["http"][0]["paths"] = ["/bucket/**"]
    proxy = await start(spec, port, backend=create_root_backend(vault))
    spec["http"].append(spec["http"][0] | {"name": "models", "credential": "models", "paths": ["/model/**"]})
    proxy.apply_policy(spec)

    environment = {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1"}
    status, stdout, stderr = await proxy.run_command(
        sys.executable, "-c", BOTO3, f"https://api.test:{port}", env=environment
    )
    assert status == 0, stderr.decode()
    assert list(objects) == ["/bucket/a b", "/bucket/x@2.png", "/bucket/é/+=%", "/model/maker.model-v1:0/invoke"]
    assert (await proxy.client.get(stdout.decode().strip())).content == b"a b" * 50_000


async def test_a_leased_password_works_upstream_until_the_sidecar_stops(
    vault, kubernetes, build_leased_spec, postgres, tmp_path
):
    async def whoami(request):
        user = BasicAuth.decode(request.headers["authorization"]).login
        connection = await asyncpg.connect(postgres, user=user)
        name = await connection.fetchval("SELECT current_user")
        await connection.close()
        return web.Response(text=name)

    spec = build_leased_spec()
    grant_vault_access(vault, spec)
    async with UpstreamServer() as server:
        server.routes["/"] = whoami
        url = f"http://api.test:{server.port}"
        spec["http"][0]["hosts"] = [url]
        async with start_sidecar(tmp_path, spec, backend=create_pod_backend(vault, kubernetes, spec)) as proxy:
            user = (await proxy.client.get(url)).raise_for_status().text
    assert user.startswith("v-kube")
    with pytest.raises(asyncpg.InvalidAuthorizationSpecificationError, match="does not exist"):
        await asyncpg.connect(postgres, user=user)
