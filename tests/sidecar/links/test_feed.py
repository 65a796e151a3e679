"""Settings that the policy feed delivers in addition to the policy."""

import asyncio
import json
from base64 import b64encode
from contextlib import suppress

import msgspec
from aiohttp import web

from outgate.pod import ServiceEndpoint
from outgate.task import Task
from outgate.wire.feed import CEILING_HOLDS, Envelope
from outgate_sidecar.links.feed import PolicyFeedLink
from outgate_sidecar.session.session import Session
from tests.support.pki import Pki
from tests.support.pod import run_pod
from tests.support.pod_network import EXTERNAL_ADDRESS
from tests.support.prerequisites import reserve_port, wait_until


async def test_proxy_login_is_sent_to_the_proxy_and_masked():
    authorizations = []

    async def handle_proxy_request(request):
        authorizations.append(request.headers.get("Proxy-Authorization"))
        return web.Response(text=str(authorizations[-1]))

    spec = {"http": [{"name": "api", "hosts": ["http://api.test"]}]}
    async with run_pod(spec, upstream_proxy=f"http://{EXTERNAL_ADDRESS}:3128") as pod:
        await pod.external.serve(3128, handle_proxy_request)
        pod._publish_policy(spec)
        pod._envelope = msgspec.structs.replace(pod._envelope, proxy_login="team:a-long-password")
        await pod._wait_for_gauge("policy_generation", 2)
        echoed = await pod.check_output("curl", "-sS", "http://api.test/")
    login = b64encode(b"team:a-long-password").decode()
    assert authorizations == [f"Basic {login}"]
    assert echoed.startswith("Basic ")
    assert login not in echoed


async def test_feed_accepts_unknown_fields_and_a_rotated_ca(tmp_path):
    old, new = Pki(tmp_path / "old"), Pki(tmp_path / "new")
    (tmp_path / "token").write_text("token")
    port, session = reserve_port(), Session(tmp_path, Task())
    link = ServiceEndpoint(f"https://127.0.0.1:{port}", str(tmp_path / "token"), old.pem, str(tmp_path / "ca.pem"))

    async def handle_feed(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json(json.loads(msgspec.json.encode(envelope)) | {"laterField": 1})
        await socket.close()
        return socket

    feed_task = asyncio.create_task(PolicyFeedLink(session, "p", lambda login: None, lambda document: None).run(link))
    for generation, pki, requires in ((1, old, CEILING_HOLDS), (2, new, "later-feature")):
        fields = {"generation": generation, "revision": generation, "requires": (requires,), "ca": new.pem}
        envelope = Envelope(uid="u", locked=False, lease=60, manifest="{}", **fields)
        runner = web.ServerRunner(web.Server(handle_feed))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=pki.create_server_context("127.0.0.1")).start()
        await wait_until(lambda generation=generation: session.generation == generation)
        await runner.cleanup()
        assert session.policy.spec.locked == (requires == "later-feature")
    feed_task.cancel()
    with suppress(asyncio.CancelledError):
        await feed_task
