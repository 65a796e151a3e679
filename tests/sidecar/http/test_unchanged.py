"""A response in which nothing is masked reaches the agent byte for byte."""

import asyncio
import gzip
import threading

import httpx
import pytest
from aiohttp import web

from outgate import events
from outgate.containment.jsonpath import FieldPath
from outgate.secret import Secret
from outgate_sidecar.http import response_body
from outgate_sidecar.http.scrubbing import codings
from outgate_sidecar.masking.scope import is_guessable
from tests.sidecar.http.test_masking import CODINGS, ECHO, MASKED_SECRET, serve_body
from tests.support.prerequisites import wait_until
from tests.support.sidecar import SECRET

TEXT = b"".join(b"line %d of a stored object\n" % number for number in range(20_000))
TEST_KEY = b"key = ghp_" + b"a1B2" * 9 + b"\n"
FILE_HEADERS = {"ETag": '"abc"', "Accept_Ranges": "bytes"}


@pytest.fixture(autouse=True)
def long_withhold_timeout(monkeypatch):
    monkeypatch.setattr(response_body, "MAX_WITHHOLD_SECONDS", 30)


async def fetch_raw(http_env, accept_encoding="gzip, deflate, br, zstd"):
    async with http_env.client.stream("GET", http_env.url, headers={"Accept-Encoding": accept_encoding}) as response:
        return response.headers, b"".join([chunk async for chunk in response.aiter_raw()])


async def get_last_outcome(http_env):
    def find_outcomes():
        return [record.body for record in http_env.review.read_records() if isinstance(record.body, events.Outcome)]

    await wait_until(find_outcomes)
    return find_outcomes()[-1]


@pytest.mark.parametrize("chunk_bytes", [None, 20_000])
@pytest.mark.parametrize("coding", ["gzip", "zstd", "gzip, br"])
async def test_clean_compressed_body_keeps_its_bytes_and_headers(http_env, coding, chunk_bytes):
    serve_body(
        http_env,
        stored := CODINGS[coding](TEXT),
        chunk_bytes=chunk_bytes,
        Content_Encoding=coding,
        Content_MD5="digest",
    )
    for accept_encoding in ("gzip, br, zstd", "identity"):
        headers, body = await fetch_raw(http_env, accept_encoding)
        assert (body, headers["content-encoding"], headers["content-md5"]) == (stored, coding, "digest")
        assert headers.get("content-length") == (None if chunk_bytes else str(len(stored)))
    assert http_env.proxy.sidecar.session.response_history.find_first_occurrence(b"line 19999 of")


async def test_body_that_is_only_vouched_from_keeps_its_bytes(http_env):
    http_env.apply_rules(http_env.make_rule(vouches=["$.email"], methods=["GET"]))
    serve_body(http_env, stored := gzip.compress(b'{"email":  "a@b.test"}'), Content_Encoding="gzip")
    headers, body = await fetch_raw(http_env)
    assert (body, headers["content-length"]) == (stored, str(len(stored)))


async def test_body_with_nothing_to_redact_keeps_its_bytes_unless_a_key_repeats(http_env):
    http_env.apply_rules(http_env.make_rule(redact=["$.a.iban"], methods=["GET"]))
    for body, expected in ((b'{"a":  1.0}', b'{"a":  1.0}'), (b'{"a": {"iban": 1}, "a": {}}', b'{"a":{}}')):
        serve_body(http_env, body)
        assert (await fetch_raw(http_env))[1] == expected


async def test_other_requests_are_served_while_a_large_document_is_filtered(http_env, monkeypatch):
    started, released, remove_matches = threading.Event(), threading.Event(), FieldPath.remove_matches

    def remove_when_released(field, document):
        started.set()
        assert released.wait(20)
        return remove_matches(field, document)

    monkeypatch.setattr(FieldPath, "remove_matches", remove_when_released)
    large = http_env.make_rule("large", paths=["/"], methods=["GET"], redact=["$.text"], vouches=["$.email"])
    http_env.apply_rules(large, http_env.make_rule())
    serve_body(http_env, b'{"email": "a@b.test", "text": "%b"}' % (b"x" * 100_000))
    large_response = asyncio.create_task(fetch_raw(http_env))
    await wait_until(started.is_set)
    assert (await http_env.client.get(f"{http_env.url}/other")).text == "ok"
    released.set()
    assert (await large_response)[1] == b'{"email":"a@b.test"}'
    assert list(http_env.proxy.sidecar.session.response_history.vouched.export_entries())


async def test_stored_gzip_with_a_secret_is_masked_recompressed_and_recorded(http_env):
    serve_body(http_env, gzip.compress(TEXT + ECHO + TEXT), chunk_bytes=9000, Content_Encoding="gzip")
    headers, body = await fetch_raw(http_env, "identity")
    assert gzip.decompress(body) == TEXT + ECHO.replace(SECRET.encode(), MASKED_SECRET.encode()) + TEXT
    assert headers["content-encoding"] == "gzip"
    assert (await get_last_outcome(http_env)).masked == 1


async def test_object_too_large_to_withhold_is_streamed_and_ends_at_a_secret(http_env, monkeypatch):
    monkeypatch.setattr(codings, "MAX_WITHHELD_BYTES", 1000)
    serve_body(http_env, stored := gzip.compress(TEXT * 2, 0), Content_Encoding="gzip")
    assert (await fetch_raw(http_env))[1] == stored
    serve_body(http_env, gzip.compress(TEXT * 2 + ECHO, 0), Content_Encoding="gzip")
    with pytest.raises(httpx.TransportError):
        await fetch_raw(http_env)


@pytest.mark.parametrize("media_type", ["text/event-stream", "application/x-ndjson"])
async def test_compressed_stream_is_not_withheld_until_its_end(http_env, monkeypatch, media_type):
    async def send_one_event(request):
        response = web.StreamResponse(headers={"Content-Type": media_type, "Content-Encoding": "gzip"})
        await response.prepare(request)
        await response.write(gzip.compress(b"data: {}\n\n"))
        await asyncio.Event().wait()

    monkeypatch.setattr(response_body, "MAX_WITHHOLD_SECONDS", 0.01 if "json" in media_type else 3600)
    http_env.routes["/"] = send_one_event
    async with http_env.client.stream("GET", http_env.url) as response:
        assert await anext(response.aiter_bytes()) == b"data: {}\n\n"


@pytest.mark.parametrize("headers", [FILE_HEADERS, {"Content_Type": "application/x-tar"}])
async def test_token_in_a_stored_file_is_unchanged_and_a_secret_is_masked(http_env, headers):
    serve_body(http_env, TEST_KEY + SECRET.encode(), **headers)
    assert (await fetch_raw(http_env))[1] == TEST_KEY + MASKED_SECRET.encode()
    serve_body(http_env, stored := gzip.compress(TEST_KEY), Content_Encoding="gzip", **headers)
    assert (await fetch_raw(http_env, "identity"))[1] == stored


async def test_token_in_an_api_response_is_masked_and_recorded(http_env):
    serve_body(http_env, TEST_KEY, ETag='W/"abc"', Accept_Ranges="bytes")
    assert (await fetch_raw(http_env))[1] == b"key = " + b"*" * 40 + b"\n"
    assert (await get_last_outcome(http_env)).masked == 1


async def test_guessable_secret_is_masked_only_for_its_own_host(http_env):
    other = f"other.test:{http_env.upstream.port}"
    http_env.apply_rules(http_env.make_rule(), http_env.make_rule("other", hosts=[other], credential=None))
    http_env.proxy.sidecar.masks.add("token", Secret(b"postgres"))
    serve_body(http_env, b"image: postgres:16 " + SECRET.encode())
    assert (await http_env.client.get(http_env.url)).text == f"image: ********:16 {MASKED_SECRET}"
    assert (await http_env.client.get(f"https://{other}")).text == f"image: postgres:16 {MASKED_SECRET}"


def test_only_short_words_and_numbers_are_guessable():
    assert all(map(is_guessable, [b"postgres", b"Password123!", b"change-me", b"123456"]))
    assert not any(map(is_guessable, [b"x7Kp2qLm", b"qwhdkzmvbrtplxna", b"a:b12", b"3f9a1c0d"]))


@pytest.mark.parametrize("has_other_rule", [False, True])
async def test_only_a_host_that_serves_nothing_but_packages_is_not_decoded(http_env, has_other_rule):
    packages = {"name": "npm", "preset": "npm", "hosts": [http_env.authority], "upstreamCA": {"pem": http_env.pki.pem}}
    other = http_env.make_rule(credential=None, hosts=[http_env.authority if has_other_rule else "other.test"])
    http_env.apply_rules(packages, other)
    await wait_until(lambda: http_env.proxy.sidecar.masks.max_span_bytes)
    serve_body(http_env, b"opaque", Content_Encoding="compress")
    http_env.routes["/widget"] = http_env.routes["/"]
    assert (await http_env.client.get(f"{http_env.url}/widget")).status_code == (502 if has_other_rule else 200)
