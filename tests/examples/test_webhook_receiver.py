import asyncio
import base64
import secrets
import sys

import httpx

from tests.support.prerequisites import ROOT, reserve_port, wait_until
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer

COMMAND = (sys.executable, "-I", "-S", ROOT / "examples/webhook-receiver.py")


async def test_example_receiver_approves_an_action_through_a_review_without_a_url(tmp_path):
    secret, port = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}", reserve_port()
    (tmp_path / "secret").write_text(secret)
    environment = {"WEBHOOK_SECRET": secret, "HOST": "127.0.0.1", "PORT": str(port), "TMPDIR": str(tmp_path)}
    webhook = {"url": f"http://127.0.0.1:{port}", "secretFile": str(tmp_path / "secret")}
    review_config = {"defaultChannel": "on-call", "channels": [{"name": "on-call", "webhook": webhook}]}
    receiver = await asyncio.create_subprocess_exec(*COMMAND, "serve", env=environment, stdout=asyncio.subprocess.PIPE)
    try:
        async with UpstreamServer() as upstream, httpx.AsyncClient(trust_env=False) as client:

            async def post_unsigned_event():
                [response] = await asyncio.gather(client.post(webhook["url"], json={}), return_exceptions=True)
                return getattr(response, "status_code", None)

            assert await wait_until(post_unsigned_event) == 401
            url = f"http://api.test:{upstream.port}"
            rule = {"name": "post", "hosts": [url], "methods": ["POST"], "class": "write", "effect": "approve"}
            async with start_sidecar(tmp_path, {"http": [rule]}, review_config=review_config) as proxy:
                request = asyncio.create_task(proxy.client.post(url))
                await receiver.stdout.readuntil(b" approve ")
                approval_id = (await receiver.stdout.readline()).split()[0]
                answer = await asyncio.create_subprocess_exec(*COMMAND, "approve", approval_id, "bob", env=environment)
                assert await answer.wait() == 0
                assert (await request).status_code == 200
    finally:
        receiver.kill()
        await receiver.wait()
