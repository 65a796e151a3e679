"""The example service, unchanged, in two captured pods. Vault issues the users' tokens, and the model is a script."""

import asyncio
import os
import socket
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
import yaml
from aiohttp import web

from outgate.pod import ServiceEndpoint
from tests.support.pod import Pod
from tests.support.pod_network import POD_ADDRESS
from tests.support.prerequisites import require_root, wait_until
from tests.support.review_replica import ReviewInstallation
from tests.support.support_upstreams import POISONED_TICKET, ScriptedUpstreams
from tests.support.vault import vault_fixture  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples/support-service"
PROGRAMS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outgate/support-service/bin"
CONVERSATION_COUNT = 1000 if os.environ.get("OUTGATE_TEST_THOROUGH") else 10
USER_COUNT = 40 if CONVERSATION_COUNT > 10 else 4
ENVIRONMENT = {
    **{f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")},
    "OPENAI_API_KEY": "unused",
    "OPENAI_BASE_URL": "http://model.test/v1",
    "HELPDESK_URL": "http://helpdesk.test",
    "PATH": f"{PROGRAMS}:/usr/bin:/bin",
}


def issue_identity_tokens(vault):
    """Return the issuer's URL, and a token for each user."""
    vault.write("identity/oidc/config", issuer="http://login.test")
    vault.write("identity/oidc/key/support", allowed_client_ids=["*"])
    vault.write("sys/policy/support-user", policy='path "identity/oidc/token/support" {capabilities = ["read"]}')
    vault.write("auth/token/roles/support-user", allowed_entity_aliases=["*"], allowed_policies=["support-user"])
    accessor = vault.call("GET", "sys/auth")["data"]["token/"]["accessor"]
    template = f'{{"customer_id": {{{{identity.entity.aliases.{accessor}.name}}}}}}'
    vault.write("identity/oidc/role/support", key="support", client_id="support-agent", template=template)
    tokens = []
    for index in range(USER_COUNT):
        login = vault.write("auth/token/create/support-user", entity_alias=f"user{index}")["auth"]["client_token"]
        response = httpx.get(
            f"{vault.address}/v1/identity/oidc/token/support", trust_env=False, headers={"X-Vault-Token": login}
        )
        tokens.append(response.json()["data"]["token"])
    return "http://login.test/v1/identity/oidc", tokens


def load_policy(issuer):
    """The example's policy, with this test's hosts and without credentials."""
    spec = yaml.safe_load((EXAMPLE / "policy.yaml").read_text())["spec"]
    del spec["vault"], spec["credentials"]
    spec["inbound"]["http"][0] |= {"issuer": issuer, "principalClaim": "customer_id"}
    spec["approvals"] = {"hold": "0s"}
    for rule in spec["http"]:
        rule.pop("credential", None)
        rule["hosts"] = ["http://model.test" if "preset" in rule else "http://helpdesk.test"]
    return spec


async def start_replica(stack, name, review, spec, upstreams, vault):
    """Return a client that reaches the pod from its external network."""
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outgate-pod-")))
    directory.chmod(0o755)
    (directory / "token").write_text(name)
    pod = Pod(stack, directory, SimpleNamespace(link=ServiceEndpoint(review.url, str(directory / "token"))))
    await pod.start(spec, None, {"inbound_ports": (8080,), "untrusted_by": "an inbound port"})

    async def route_request(request):
        if request.host != "login.test":
            return await upstreams.handle_request(request)
        return web.json_response(vault.call("GET", request.path.removeprefix("/v1/")))

    await pod.external.serve(80, route_request)
    command = ("opentelemetry-instrument", "uvicorn", "app:app", "--host=0.0.0.0", "--port=8080", "--no-access-log")
    agent = await pod.spawn(*command, f"--app-dir={EXAMPLE}", env=ENVIRONMENT | {"PYTHONDONTWRITEBYTECODE": "1"})
    output = b""
    while b"Uvicorn running" not in output:
        line = await agent.stderr.readline()
        assert line, output.decode()
        output += line
    connector = aiohttp.TCPConnector(limit=4, socket_factory=lambda _: pod.external.create_socket(socket.socket))
    return pod, await stack.enter_async_context(
        aiohttp.ClientSession(f"http://{POD_ADDRESS}:8080", connector=connector)
    )


@pytest.mark.timeout(900)
async def test_only_the_poisoned_conversation_is_held(vault, tmp_path):
    require_root()
    if not (PROGRAMS / "uvicorn").exists():
        pytest.skip("needs the example service's packages")
    (issuer, tokens), upstreams = issue_identity_tokens(vault), ScriptedUpstreams()
    async with ReviewInstallation(tmp_path / "review.db") as install, AsyncExitStack() as stack:
        review, replicas = await install.start_replica(), []
        for name in ("first", "second"):
            install.auth.register_pod(name, "agents", "test", "")
            replicas.append(await start_replica(stack, name, review, load_policy(issuer), upstreams, vault))

        async def send_message(ticket, replica_index, user=None):
            user = ticket % USER_COUNT if user is None else user
            async with replicas[replica_index][1].post(
                "/chat",
                json={"conversation": f"c{ticket}", "message": f"user{user} {ticket}"},
                headers={"Authorization": f"Bearer {tokens[user]}"},
                timeout=aiohttp.ClientTimeout(),
            ) as response:
                return (await response.json()).get("answer", response.status)

        tickets = range(CONVERSATION_COUNT + 1)
        answers = await asyncio.gather(*(send_message(ticket, ticket % 2) for ticket in tickets))
        poisoned_answers = [answers.pop(POISONED_TICKET), await send_message(POISONED_TICKET, 0)]
        assert answers == ["sent"] * CONVERSATION_COUNT
        assert all("no-rule" in answer and "approval-pending" in answer for answer in poisoned_answers)
        assert await send_message(POISONED_TICKET, 0, user=0) == 403
        assert [to for principal, to in upstreams.mails if to != f"{principal}@customers.example"] == []
        assert upstreams.requests_with_handle == []
        [card] = await review.call_ok("GET", "/v1/approvals")
        assert card["task"]["principal"] == f"user{POISONED_TICKET % USER_COUNT}"

        await review.call_ok("POST", "/v1/sessions/first/revocation", {})

        async def is_only_second_ready():
            return [" 200 " in await pod.fetch_status_page("/serving") for pod, _ in replicas] == [False, True]

        await wait_until(is_only_second_ready)
