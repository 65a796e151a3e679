import hashlib
from urllib.parse import parse_qsl, unquote_to_bytes

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from outgate.policy.hosts import parse_destination
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.support import aws
from tests.support.credentials import CredentialClient, build_credential_spec


def create_client(service):
    spec = build_credential_spec({"aws": {"service": service, "region": "eu-west-1"}}, key=None)
    return CredentialClient(create_file_backend(yaml.safe_dump({"api": aws.KEYS}).encode()), spec)


async def sign_request(service, target, headers=None, body=b""):
    """Signs a request, and checks the signature."""
    grant = await create_client(service).get_grant()
    request = HttpAction(
        parse_destination("https", "api.test"), "PUT", target, {b"host": b"API.test:443", **(headers or {})}
    )
    grant.attach(request, hashlib.sha256(body).digest() if grant.needs_digest(request) else None)
    sent = {name.decode(): value.decode() for name, value in request.headers.items()}
    aws.verify_signature(service, "PUT", request.target, sent, body)
    return request


_SEGMENTS = st.lists(st.sampled_from([*"aZ~@:+=,$*(!", "%20", "%2b", "%C3%A9", "%25"]), min_size=1, max_size=4)
_QUERIES = st.lists(st.sampled_from([*"ab-=&+/@:;", "%20", "%2B", "%26", "%c3%a9"]), max_size=12)


@given(st.sampled_from(["s3", "bedrock"]), st.lists(_SEGMENTS.map("".join), max_size=3), _QUERIES.map("".join))
async def test_any_target_has_valid_signature_and_equivalent_encoding(service, segments, query):
    path = "/" + "/".join(segments)
    sent_path, _, sent_query = (await sign_request(service, f"{path}?{query}", body=b"{}")).target.partition("?")
    assert unquote_to_bytes(sent_path) == unquote_to_bytes(path)
    assert parse_qsl(sent_query, True) == parse_qsl(query, True)


@pytest.mark.parametrize(
    "claim",
    [None, b"UNSIGNED-PAYLOAD", b"STREAMING-UNSIGNED-PAYLOAD-TRAILER", hashlib.sha256(b"x").hexdigest().encode()],
)
async def test_an_upload_to_s3_is_not_spooled(claim):
    request = await sign_request("s3", "/b/k", {b"x-amz-content-sha256": claim} if claim else {}, b"x")
    assert not (await create_client("s3").get_grant()).needs_digest(request)
    assert request.headers[b"x-amz-content-sha256"] == (claim or b"UNSIGNED-PAYLOAD")


async def test_non_s3_signature_uses_computed_body_digest():
    request = await sign_request("sts", "/", {b"x-amz-content-sha256": b"0" * 64}, b"Action=GetCallerIdentity")
    assert request.headers[b"x-amz-content-sha256"] != b"0" * 64


async def test_agent_signature_and_session_token_are_stripped():
    presigned = "X-Amz-Algorithm=a&X-Amz-Credential=b&x-amz-signature=c&AWSAccessKeyId=d&Signature=e&Expires=1"
    agent_headers = {
        b"x-amz-security-token": b"mine",
        b"x-amz-date": b"20000101T000000Z",
        b"x-amz-meta-a": b"two  spaces",
    }
    assert (await sign_request("s3", f"/b/k?{presigned}&versionId=3", agent_headers)).target == "/b/k?versionId=3"


@pytest.mark.parametrize(
    ("service", "headers"),
    [
        ("s3", {b"x-amz-content-sha256": b"STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}),
        ("transcribe", {b"x-amz-content-sha256": b"STREAMING-AWS4-HMAC-SHA256-EVENTS"}),
        ("s3", {b"x-amz-meta-a": b"\xff"}),
    ],
)
async def test_unsignable_request_is_refused(service, headers):
    with pytest.raises(ActionRefusedError) as raised:
        await sign_request(service, "/", headers)
    assert raised.value.reason is Reason.MALFORMED


async def test_every_key_is_masked_and_the_agent_gets_placeholders():
    client = create_client("s3")
    await client.get_grant()
    assert all(map(client.is_masked, aws.KEYS.values()))
    assert client.is_masked(aws.KEYS["session_token"].encode().hex(" "))
    assert client.rules["api"].credential.get_placeholder_variables().keys() == {
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
    }
