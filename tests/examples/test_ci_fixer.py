"""Every field of examples/ci-fixer.yaml is enforced.

A mutation test changes each field that affects decisions, and expects one of the example's cases to fail. The fields
in `INTEGRATION_FIELDS` are tested with a sidecar, review, Vault or admission.
"""

import asyncio
import base64
import copy
import json
import time
from pathlib import Path

import httpx
import pytest
import yaml
from aiohttp import web
from click.testing import CliRunner
from msgspec.structs import replace

from outgate.authoring.cases import CaseSuite
from outgate.authoring.runner import run_suite
from outgate.loader.documents import load_spec, resolve_cas
from outgate.policy.findings import PolicyError
from outgate.policy.validation import convert_to_model
from outgate.task import Task
from outgate_cli.local_deployment import build_local_envelope
from outgate_cli.main import main
from tests.support.credentials import create_pod_backend, grant_vault_access
from tests.support.pki import Pki
from tests.support.prerequisites import wait_until
from tests.support.review_channels import WebhookReceiver
from tests.support.sidecar import start_sidecar
from tests.support.sshd import get_shared_sshd
from tests.support.upstream import UpstreamServer
from tests.support.vault import kubernetes_fixture, vault_fixture  # noqa: F401

FILE = Path(__file__).parents[2] / "examples/ci-fixer.yaml"
SPEC = yaml.safe_load(FILE.read_text())["spec"]
SUITE = convert_to_model(yaml.safe_load(FILE.with_suffix(".test.yaml").read_text()), CaseSuite)
INTEGRATION_FIELDS = {"name", "serviceAccounts", "vault", "inject", "env", "upstreamCA", "hostKeys", "approvals"}
ALTERNATIVE_VALUES = {
    "mode": "audit",
    "class": "destructive",
    "methods": ["PUT"],
    "approval": "required",
    "credential": "model",
    "per": "3h",
    "requests": 10_000,
    **{key: ["other"] for key in ("hosts", "users", "commands", "repos", "tools")},
    "after": ["untrusted"],
    "rules": ["packages"],
}


def list_field_paths(value, path=()):
    if isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict)):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from () if key in INTEGRATION_FIELDS else list_field_paths(inner, (*path, key))
    else:
        yield path


def generate_variants(path):
    """Yield each valid policy in which the field at `path` is removed or has another value."""
    for other in (None, ALTERNATIVE_VALUES.get(path[-1]), "write", ["other:1"]):
        spec = parent = copy.deepcopy(SPEC)
        for key in path[:-1]:
            parent = parent[key]
        parent.pop(path[-1]) if other is None else parent.update({path[-1]: other})
        if path[0] == "ssh" and path[-1] == "credential":
            spec["credentials"].append({"name": "write", "vault": {"mount": "kv", "path": "a"}})
        if path[-1] == "class" and other == "write":
            parent["class"] = "read"
        try:
            yield load_spec(spec)
        except PolicyError:
            continue


def test_mutating_any_decision_field_fails_a_case():
    def fails_a_case(policy):
        return any(run_suite(policy, replace(SUITE, cases=(case,)))[0].failure for case in SUITE.cases)

    assert not fails_a_case(load_spec(SPEC))
    paths = list(list_field_paths(SPEC))
    assert len(paths) > 50
    variants = {path: list(generate_variants(path)) for path in paths}
    # `owner` requires the rule's `labels`, so every mutation of them is invalid.
    assert [path for path in paths if not variants[path]] == [("http", 5, "labels")]
    assert [path for path in paths if variants[path] and not any(map(fails_a_case, variants[path]))] == []


def test_only_its_service_account_is_admitted_and_gets_placeholders():
    def inject(account):
        metadata = {"namespace": "agents", "labels": {"outgate.dev/policy": "ci-fixer"}}
        spec = {"serviceAccountName": account, "containers": [{"name": "agent", "image": "agent:1"}]}
        pod = json.dumps({"kind": "Pod", "metadata": metadata, "spec": spec})
        return CliRunner().invoke(main, ["inject", "-f", str(FILE), "-"], input=pod)

    variables = {
        variable["name"]: variable.get("value")
        for variable in yaml.safe_load(inject("ci-fixer").stdout)["spec"]["containers"][0]["env"]
    }
    assert variables["MODEL_API_KEY"] == variables["GITHUB_TOKEN"] == "outgate-placeholder"
    assert inject("other").exit_code == 1


@pytest.fixture(scope="module")
def secrets(vault):
    vault.put_secret("agents/model", **{"api-key": "the-model-key-0123"})
    vault.put_secret("agents/github", token="the-github-token-0123")
    vault.mount("ssh-client", "ssh")
    vault.write("ssh-client/config/ca", key_type="ed25519")
    role = {"allow_user_certificates": True, "allowed_users": "deploy", "allow_user_key_ids": True}
    vault.write("ssh-client/roles/deploy", key_type="ca", **role)
    grant_vault_access(vault, SPEC)


async def test_credentials_trust_and_approvals_are_enforced_by_a_real_sidecar(tmp_path, vault, kubernetes, secrets):
    """Its hosts are moved to this test's servers. The CRM's certificate is from the CA that the ConfigMap holds."""
    public, internal, sshd = Pki(tmp_path / "public"), Pki(tmp_path / "internal"), get_shared_sshd()
    names = [host for rule in SPEC["http"] + SPEC["ssh"] for host in rule["hosts"]]

    async def customer(request):
        return web.json_response({"email": "buyer@example.com", "iban": "DE00123"})

    async with (
        UpstreamServer(public.create_server_context(*names)) as outside,
        UpstreamServer(internal.create_server_context(*names)) as crm,
        WebhookReceiver(tmp_path) as receiver,
        start_sidecar(
            tmp_path,
            {},
            backend=create_pod_backend(vault, kubernetes, SPEC),
            resolve=dict.fromkeys(names, "127.0.0.1"),
            review_config={"channels": [{"name": "on-call", **receiver.settings}]},
            task=Task(params={"issue": 7}),
        ) as proxy,
    ):
        crm.routes["/customers/1"] = customer
        spec = copy.deepcopy(SPEC)
        for rule in spec["http"]:
            rule["hosts"] = [f"{rule['hosts'][0]}:{port}" for port in (outside.port, crm.port)]
            rule.setdefault("upstreamCA", {"pem": public.pem})
        spec["ssh"][0]["hosts"] = [f"billing.prod.example.com:{sshd.port}"]
        resolved = resolve_cas(load_spec(spec).spec, {"internal-ca": {"ca.crt": internal.pem}}.get)
        proxy.sidecar.feed.apply_envelope(build_local_envelope(resolved, 2))
        client, review, port = proxy.client, proxy.review, outside.port

        await client.post(f"https://llm.example.com:{port}/v1/messages", json={"messages": []})
        await client.get(f"https://api.github.com:{port}/repos/acme/widget/issues/7")
        await client.get(f"https://github.com:{port}/acme/widget/info/refs?service=git-upload-pack")
        assert [
            request.headers.get("x-api-key") or request.headers["authorization"] for request in outside.requests
        ] == [
            "the-model-key-0123",
            "Bearer the-github-token-0123",
            "Basic " + base64.b64encode(b"x-access-token:the-github-token-0123").decode(),
        ]

        comment = asyncio.create_task(client.post(f"https://api.github.com:{port}/repos/acme/widget/issues/7/comments"))
        card = await review.wait_for_card()
        await wait_until(lambda: "approval.pending" in receiver.get_event_types())
        assert card["expires"] - time.time() == pytest.approx(900, abs=60)
        assert (await review.call_api("POST", f"/v1/approvals/{card['id']}/decisions", {"decision": "deny"}))[0] == 403
        await review.submit_vote(card["id"], "deny", groups=["sre"])
        assert (await comment).json()["reason"] == "approval-denied", "it waited for the answer"

        login = ("ssh", f"-p{sshd.port}", "deploy@billing.prod.example.com", "systemctl restart billing-api")
        restart = asyncio.create_task(proxy.run_command(*login))
        await review.submit_vote((await review.wait_for_card())["id"], groups=["sre"])
        status, _, stderr = await restart
        assert status == 126 and b"host key" in stderr, "one approval got it a certificate, and the pin stopped it"

        replies = [
            await client.get(f"https://crm.internal.example.com:{server_port}/customers/1")
            for server_port in (port, crm.port)
        ]
        assert (replies[0].status_code, replies[1].json()) == (httpx.codes.BAD_GATEWAY, {"email": "buyer@example.com"})
