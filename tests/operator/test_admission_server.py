"""The admission server attributes an error to the caller only if the request is malformed."""

import pytest
from aiohttp.test_utils import TestClient, TestServer

from outgate_operator.server import create_admission_application

REQUEST = {"resource": {"group": "", "version": "v1", "resource": "pods"}, "userInfo": {}, "object": {}}


@pytest.fixture
async def client():
    async def dispatch_with_a_bug(review, webhook):
        raise KeyError("a bug in the operator")

    async with TestClient(TestServer(create_admission_application(dispatch_with_a_bug, {"check-pod"}))) as client:
        yield client


async def test_handler_exception_is_logged_and_returns_500(client, caplog):
    assert (await client.post("/check-pod", json={"request": REQUEST})).status == 500
    assert "a bug in the operator" in caplog.text


@pytest.mark.parametrize("field", REQUEST)
async def test_malformed_review_returns_400_with_the_field_path(client, field):
    response = await client.post("/check-pod", json={"request": REQUEST | {field: []}})
    assert response.status == 400
    assert f"$.request.{field}" in await response.text()


@pytest.mark.parametrize("body", [b"", b"[]", b'"\xff"', b"[" * 100_000], ids=["empty", "array", "not-utf-8", "nested"])
async def test_body_that_is_not_a_json_object_returns_400(client, body):
    assert (await client.post("/check-pod", data=body)).status == 400
