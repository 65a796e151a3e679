import asyncio
import base64
import gzip
import json
import zlib
from compression import zstd
from urllib.parse import quote

import brotli
import pytest
from aiohttp import web

from outgate_sidecar.http import response_body
from tests.support.prerequisites import wait_until
from tests.support.sidecar import SECRET

MASKED_SECRET = "*" * len(SECRET)
ECHO = f"before {SECRET} after".encode()
CODINGS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": brotli.compress,
    "zstd": zstd.compress,
    "gzip, br": lambda data: brotli.compress(gzip.compress(data)),
}


def serve_body(http_env, body, *, chunk_bytes=None, **headers):
    async def handler(request):
        response = web.StreamResponse(headers={name.replace("_", "-"): value for name, value in headers.items()})
        response.content_length = None if chunk_bytes else len(body)
        await response.prepare(request)
        for offset in range(0, len(body), chunk_bytes or len(body)):
            await response.write(body[offset : offset + (chunk_bytes or len(body))])
            await asyncio.sleep(0.001)
        return response

    http_env.routes["/"] = handler


@pytest.mark.parametrize("chunk_bytes", [None, 1, 7])
async def test_echoed_secret_is_masked_at_any_chunk_size(http_env, client, chunk_bytes):
    serve_body(http_env, ECHO, chunk_bytes=chunk_bytes, X_Echo=f"Bearer {SECRET}")
    response = await client.get(http_env.url)
    assert (response.text, response.headers["x-echo"]) == (f"before {MASKED_SECRET} after", f"Bearer {MASKED_SECRET}")


@pytest.mark.parametrize("chunk_bytes", [None, 3])
@pytest.mark.parametrize("coding", CODINGS)
async def test_compressed_echo_arrives_intact_with_the_secret_masked(http_env, coding, chunk_bytes):
    padding = b"x" * 200_000 if chunk_bytes is None else b""
    serve_body(http_env, CODINGS[coding](padding + ECHO + padding), chunk_bytes=chunk_bytes, Content_Encoding=coding)
    response = await http_env.client.get(http_env.url, headers={"Accept-Encoding": "gzip, deflate, br, zstd"})
    assert response.content == padding + f"before {MASKED_SECRET} after".encode() + padding


async def test_base64_url_and_json_encodings_are_masked(http_env):
    encodings = [base64.b64encode(b"u" * shift + SECRET.encode() + b"!").decode() for shift in range(3)]
    encodings += [quote(SECRET, safe=""), json.dumps(SECRET).replace("/", "\\/")]
    serve_body(http_env, "\n".join(encodings).encode())
    for original, masked in zip(encodings, (await http_env.client.get(http_env.url)).text.split("\n"), strict=True):
        assert len(masked) == len(original) and masked.count("*") >= len(SECRET)


async def test_echo_through_a_rule_with_no_credential_is_masked_too(http_env):
    http_env.apply_rules(http_env.make_rule(credential=None))
    serve_body(http_env, ECHO)
    await wait_until(lambda: http_env.proxy.sidecar.masks.max_span_bytes)
    assert SECRET not in (await http_env.client.get(http_env.url)).text


async def test_unsupported_coding_gets_502(http_env):
    serve_body(http_env, b"opaque", Content_Encoding="compress")
    assert (await http_env.client.get(http_env.url)).status_code == 502


async def test_compression_bomb_is_decoded_only_as_fast_as_it_is_read(http_env):
    serve_body(http_env, gzip.compress(gzip.compress(bytes(2**20)) * 8192), Content_Encoding="gzip, gzip")
    async with http_env.client.stream("GET", http_env.url) as response:
        assert set(await anext(response.aiter_bytes())) == {0}
        assert (await http_env.client.get(f"{http_env.url}/other")).text == "ok"


async def test_placeholder_in_a_body_is_not_substituted(http_env):
    await http_env.client.post(http_env.url, content=b"my key is outgate-placeholder")
    assert http_env.requests[0].body == b"my key is outgate-placeholder"


async def test_exception_in_response_head_forwards_none_of_the_body(http_env, client, monkeypatch, caplog):
    def raise_lookup_error(*arguments):
        raise LookupError

    serve_body(http_env, gzip.compress(ECHO), Content_Encoding="gzip")
    monkeypatch.setattr(response_body, "select_scrubber", raise_lookup_error)
    response = await client.get(http_env.url)
    assert response.json()["reason"] == "internal"
    assert "LookupError" in caplog.text
    caplog.clear()
