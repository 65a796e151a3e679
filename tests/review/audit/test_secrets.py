import asyncio
import logging

from aiohttp import web
from prometheus_client import REGISTRY, generate_latest

from outgate import events
from outgate.records.redaction import REDACTED
from outgate_sidecar.masking.secret_index import SecretIndex
from outgate_sidecar.telemetry.decision_log import log_decisions
from tests.support.pki import Pki
from tests.support.sidecar import SECRET, start_sidecar
from tests.support.upstream import UpstreamServer

NAMED_SECRET, PATTERNED_SECRET, ISSUED_SECRET = (
    "correct-horse-battery",
    "ghp" + "_" + "q7Zp2LmX9vB4nR8sK1tY6wC3",
    "Zx81Kq0PwLm42VbNy7Td5RcE",
)


async def test_secrets_appear_in_no_export_database_file_log_or_metric(tmp_path, caplog):
    """`SECRET` is from Vault and is echoed. The agent sends the others; an upstream issued `ISSUED_SECRET`."""
    for logger_name in ("outgate_sidecar", "outgate_review"):
        caplog.set_level(logging.DEBUG, logger_name)
    pki = Pki(tmp_path)

    async def log_in(request):
        return web.json_response(
            {"yours": request.headers["Authorization"], "ticket": ISSUED_SECRET, "mail": "a@b.test"}
        )

    async with UpstreamServer(pki.create_server_context("api.test")) as upstream:
        upstream.routes["/login"] = log_in
        host = f"api.test:{upstream.port}"
        rule = {"hosts": [host], "credential": "token", "upstreamCA": {"pem": pki.pem}}
        token = {"name": "token", "vault": {"mount": "kv", "path": "a", "key": "b"}, "inject": {"bearer": {}}}
        rules = [
            {"name": "read", **rule},
            {"name": "write", "methods": ["POST"], "class": "write", **rule},
            {"name": "ask", "methods": ["PUT"], "class": "write", "effect": "approve", **rule},
        ]
        spec = {"vault": {"role": "test"}, "credentials": [token], "http": rules}
        async with start_sidecar(tmp_path, spec) as proxy:
            sidecar, review = proxy.sidecar, proxy.review

            async def send_request(method):
                target = f"https://{host}/{PATTERNED_SECRET}?page=7&password={NAMED_SECRET}&t={ISSUED_SECRET}"
                body = {"to": "a@b.test", "ticket": ISSUED_SECRET}
                return (
                    await proxy.client.request(method, target, headers={"X-Api-Key": NAMED_SECRET}, json=body)
                ).status_code

            with (tmp_path / "stdout").open("wb") as stdout:
                async with log_decisions(sidecar.session, sidecar.metrics, sidecar.settings, stdout.fileno()):
                    await proxy.client.get(f"https://{host}/login")
                    assert [await send_request(method) for method in ("GET", "POST", "DELETE")] == [200, 200, 403]
                    held_request = asyncio.create_task(send_request("PUT"))
                    card = await review.wait_for_card()
                    await review.submit_vote(card["id"])
                    assert await held_request == 200
            assert all(SECRET in request.headers["Authorization"] for request in upstream.requests)
            assert NAMED_SECRET in card["target"]
            opened = await proxy.get_events()
            assert sum(isinstance(event, events.Intent) for event in opened) == 4
            assert f"page=7&password={REDACTED}" in repr(opened)
            outputs = {
                "opened records": repr(opened).encode(),
                "search": repr(await review.call_ok("GET", "/v1/records")).encode(),
                "export": await review.fetch_export(),
                "log": caplog.text.encode() + (tmp_path / "stdout").read_bytes(),
                "metrics": generate_latest(sidecar.metrics) + generate_latest(REGISTRY),
            }
            for path in (*review.state.iterdir(), *(tmp_path / "sidecar/journal").iterdir()):
                outputs[path.name] = path.read_bytes()
    index = SecretIndex({secret.encode(): secret for secret in (SECRET, NAMED_SECRET, PATTERNED_SECRET, ISSUED_SECRET)})
    leaks = [(span.name, name) for name, data in outputs.items() for span in index.find_secrets(data, index.triggers)]
    assert not leaks, str(leaks)
    assert b'"decision":"allowed"' in outputs["log"] and b"outgate_decisions_total" in outputs["metrics"]
