import asyncio
import base64
import email
import gzip
import random
import re
import sys

import httpx
import pytest
from aiohttp import web

from tests.support.sidecar import SECRET
from tests.support.tokens import INSTALLATION_TOKEN

FILLER = random.Random(0).randbytes(30_000)
CONTENT = b"%b %b %b %b" % (SECRET.encode(), FILLER, INSTALLATION_TOKEN.encode(), SECRET.encode())
MASKED = b"%b %b %b %b" % (b"*" * len(SECRET), FILLER, b"*" * len(INSTALLATION_TOKEN), b"*" * len(SECRET))
SIZE = len(CONTENT)
SIGNATURE = "AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders=host;range;x-amz-date, Signature=c"


def serve_ranges(http_env, content=CONTENT, *, max_length=sys.maxsize, signed_range=None, headers=None):
    async def handle(request):
        value = request.headers.get("x-ms-range") or request.headers.get("Range")
        if signed_range not in (None, value):
            return web.Response(status=403)
        if value is None:
            return web.Response(body=content, headers=headers)
        first, last = re.search(r"(\d*)-(\d*)", value).groups()
        start = int(first) if first else max(0, len(content) - int(last))
        body = content[start : int(last) + 1 if first and last else None][:max_length]
        if not body:
            return web.Response(status=416, headers={"Content-Range": f"bytes */{len(content)}"})
        content_range = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        return web.Response(status=206, body=body, headers={"Content-Range": content_range, **(headers or {})})

    http_env.routes["/"] = http_env.routes["/bucket/key"] = handle


async def read_raw_range(http_env, value):
    async with http_env.client.stream("GET", http_env.url, headers={"Range": value}) as response:
        return response.status_code, b"".join([chunk async for chunk in response.aiter_raw()])


@pytest.mark.parametrize("header", ["Range", "x-ms-range"])
async def test_each_range_is_a_slice_of_the_masked_content(http_env, client, header):
    serve_ranges(http_env, headers={"Content-MD5": "of the widened range", "x-amz-checksum-crc32": "of the object"})
    token_start = CONTENT.index(b"ghs_")
    slices = {f"{index}-{index}": (index, index + 1) for index in range(0, len(SECRET) + 2, 3)}
    slices |= {"0-19": (0, 20), "20-": (20, SIZE), "-7": (SIZE - 7, SIZE), "15000-15099": (15000, 15100)}
    slices |= {f"{token_start + 200}-{SIZE + 99}": (token_start + 200, SIZE)}
    for value, (start, end) in slices.items():
        response = await client.get(http_env.url, headers={header: f"bytes={value}"})
        assert (response.status_code, response.content) == (206, MASKED[start:end])
        assert response.headers["content-range"] == f"bytes {start}-{end - 1}/{SIZE}"
        assert response.headers.keys().isdisjoint({"content-md5", "x-amz-checksum-crc32"})


async def test_multiple_ranges_arrive_as_masked_parts(http_env, client):
    serve_ranges(http_env)
    response = await client.get(http_env.url, headers={"Range": "bytes=0-4, 3-9, 12-99, -6"})
    head = f"Content-Type: {response.headers['content-type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + response.content).get_payload()
    assert [(part["Content-Range"], part.get_payload(decode=True)) for part in parts] == [
        (f"bytes {start}-{end - 1}/{SIZE}", MASKED[start:end]) for start, end in ((0, 10), (12, 100), (SIZE - 6, SIZE))
    ]


@pytest.mark.parametrize("value", [f"{SIZE}-", f"{SIZE + 99_999}-{SIZE + 100_000}", "-0"])
async def test_unsatisfiable_range_gets_416(http_env, value):
    serve_ranges(http_env)
    response = await http_env.client.get(http_env.url, headers={"Range": f"bytes={value}"})
    assert (response.status_code, response.headers["content-range"]) == (416, f"bytes */{SIZE}")


@pytest.mark.parametrize(
    ("value", "status"), [("bytes=0-9x", 200), ("bytes 0-9", 200), ("0-9", 502), ("items=0-9", 502)]
)
async def test_lenient_upstream_cannot_serve_a_range_that_was_not_widened(http_env, value, status):
    serve_ranges(http_env)
    response = await http_env.client.get(http_env.url, headers={"Range": value})
    assert response.status_code == status and SECRET[:10] not in response.text


async def test_range_in_another_unit_is_unchanged(http_env):
    async def handle(request):
        return web.Response(status=206, text="[]", headers={"Content-Range": f"{request.headers['Range']}/50"})

    http_env.routes["/"] = handle
    response = await http_env.client.get(http_env.url, headers={"Range": "0-9"})
    assert (response.status_code, response.headers["content-range"], response.text) == (206, "0-9/50", "[]")


async def test_capped_response_does_not_end_inside_a_secret(http_env):
    serve_ranges(http_env, max_length=SIZE - 5)
    status, body = await read_raw_range(http_env, "bytes=0-")
    assert status == 206 and body and MASKED.startswith(body)


async def test_base64_secret_is_masked_across_ranges(http_env):
    serve_ranges(http_env, content := base64.encodebytes(bytes(50) + SECRET.encode()))
    body = b"".join([(await read_raw_range(http_env, f"bytes={value}"))[1] for value in ("0-71", "72-84", "85-")])
    assert len(body) == len(content) and body.count(b"*") >= len(SECRET)


async def test_ranges_of_a_compressed_object_are_unchanged_unless_it_contains_a_secret(http_env):
    serve_ranges(http_env, archive := gzip.compress(FILLER), headers={"Content-Encoding": "gzip"})
    assert await read_raw_range(http_env, "bytes=20000-20099") == (206, archive[20000:20100])
    serve_ranges(http_env, gzip.compress(FILLER + SECRET.encode(), 0), headers={"Content-Encoding": "gzip"})
    with pytest.raises(httpx.TransportError):
        await read_raw_range(http_env, "bytes=-20")


async def test_range_that_the_agent_signed_is_sent_unchanged_only_if_the_upstream_verifies_it(http_env):
    serve_ranges(http_env)
    await http_env.client.get(http_env.url)
    http_env.apply_rules(http_env.make_rule(credential=None))
    headers = {"Range": "bytes=5-9", "Authorization": SIGNATURE}
    assert (await http_env.client.get(http_env.url, headers=headers)).content == b"*****"
    serve_ranges(http_env, FILLER, signed_range="bytes=5-9")
    assert (await http_env.client.get(http_env.url, headers=headers)).content == FILLER[5:10]


DOWNLOAD_FILE = """
import sys, boto3
from boto3.s3.transfer import TransferConfig
keys = dict(aws_access_key_id="a", aws_secret_access_key="b")
s3 = boto3.client("s3", endpoint_url=sys.argv[1], region_name="us-east-1", **keys)
config = TransferConfig(multipart_threshold=1000, multipart_chunksize=7550, preferred_transfer_client="classic")
s3.download_file("bucket", "key", sys.argv[2], Config=config)
"""


async def test_boto3_parallel_download_arrives_intact_and_masked(http_env, tmp_path):
    serve_ranges(http_env, headers={"ETag": '"v1"'})
    status, _, errors = await http_env.proxy.run_command(
        sys.executable, "-c", DOWNLOAD_FILE, http_env.url, str(tmp_path / "copy")
    )
    assert status == 0, errors.decode()
    assert (tmp_path / "copy").read_bytes() == CONTENT.replace(SECRET.encode(), b"*" * len(SECRET))
    assert sum("Range" in request.headers for request in http_env.requests) == 5


async def test_token_is_masked_in_headers_and_body_only_on_a_rule_with_a_credential(http_env):
    async def handle(request):
        response = web.StreamResponse(headers={"X-Token": INSTALLATION_TOKEN})
        await response.prepare(request)
        for start in range(0, len(INSTALLATION_TOKEN), 150):
            await response.write(INSTALLATION_TOKEN[start : start + 150].encode())
            await asyncio.sleep(0.001)
        return response

    http_env.routes["/"] = handle
    for credential, expected in (("token", "*" * len(INSTALLATION_TOKEN)), (None, INSTALLATION_TOKEN)):
        http_env.apply_rules(http_env.make_rule(credential=credential))
        response = await http_env.client.get(http_env.url)
        assert response.text == response.headers["x-token"] == expected
