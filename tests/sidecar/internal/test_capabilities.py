import pytest

from outgate.task import Task
from tests.support.pki import Pki
from tests.support.prerequisites import wait_until
from tests.support.sidecar import SECRET, start_sidecar

INTERNAL_URL = "http://outgate.internal"


async def test_json_lists_each_rule_with_explicit_defaults(agent):
    agent.apply_policy(
        http=[
            {"name": "docs", "hosts": ["docs.test"], "paths": ["/a/**"], "when": "method == 'GET'"},
            {"name": "never", "hosts": ["docs.test"], "paths": ["/a/b"], "effect": "deny"},
        ],
        ssh=[agent.sshd.build_rule(commands=["uptime"], effect="approve")],
        tcp=[{"name": "db", "hosts": ["db.test:5432"], "class": "write"}],
    )
    capabilities = (await agent.client.get(INTERNAL_URL)).json()
    docs, never = capabilities["http"]
    assert docs == {
        "name": "docs",
        "hosts": ["docs.test"],
        "paths": ["/a/**"],
        "when": "method == 'GET'",
        "effect": "allow",
        "class": "read",
        "methods": ["GET", "HEAD"],
    }
    assert (never["effect"], never["methods"], "class" in never) == ("deny", ["*"], False)
    assert (capabilities["ssh"][0]["commands"], capabilities["ssh"][0]["effect"]) == (["uptime"], "approve")
    assert capabilities["tcp"] == [{"name": "db", "hosts": ["db.test:5432"], "class": "write", "effect": "allow"}]


@pytest.mark.parametrize(
    ("path", "accept", "media"),
    [
        ("/", "*/*", "application/json"),
        ("/", "application/json, text/plain, */*", "application/json"),
        ("/", "text/markdown", "text/markdown"),
        ("/", "text/html,application/xhtml+xml", "text/markdown"),
        ("/index.md", "*/*", "text/markdown"),
        ("/index.json", "text/html", "application/json"),
    ],
)
async def test_media_type_is_selected_by_path_then_accept_header(agent, path, accept, media):
    response = await agent.client.get(INTERNAL_URL + path, headers={"Accept": accept})
    assert response.headers["content-type"].partition(";")[0] == media
    assert agent.url in response.text


async def test_markdown_describes_only_the_fields_in_use(agent):
    agent.apply_policy(http=[agent.create_rule(upgrade=True)])
    text = (await agent.client.get(f"{INTERNAL_URL}/index.md")).text
    assert "### api\n" in text and "- upgrade: `true`" in text and "Permit WebSocket connections." in text
    assert "deferred" not in text and "SSH" not in text


@pytest.mark.parametrize("path", ["/index.json", "/index.md"])
async def test_vault_paths_secrets_approvers_and_networks_are_omitted(agent, tmp_path, path):
    agent.apply_policy(
        serviceAccounts=["hidden-account"],
        approvals={"approvers": {"users": ["hidden-person"]}},
        http=[
            agent.create_rule(),
            {"name": "wide", "hosts": ["*.ex.test"], "networks": ["10.9.0.0/16"]},
            {"name": "own", "hosts": ["own.test"], "upstreamCA": {"pem": Pki(tmp_path / "pki").pem}},
        ],
        ssh=[agent.sshd.build_rule(commands=["uptime"])],
    )
    assert (await agent.client.get(agent.url)).text == "ok"
    text = (await agent.client.get(INTERNAL_URL + path)).text
    assert all(expected in text for expected in ("*.ex.test", "own.test", "uptime"))
    assert [
        text_fragment
        for text_fragment in ("hidden", "vault", SECRET, "10.9.0.0", "CERTIFICATE", "ssh-ed25519")
        if text_fragment in text
    ] == []


async def test_capabilities_reflect_policy_updates_labels_approvals_and_locks(agent):
    async def fetch_capabilities():
        return (await agent.client.get(INTERNAL_URL)).json()

    await agent.client.get(agent.url)
    agent.apply_policy(http=[agent.create_rule("held", effect="approve", hold="0s")])
    approval_id = (await agent.client.post(agent.url)).headers["outgate-approval"]
    capabilities = await fetch_capabilities()
    assert (capabilities["http"][0]["name"], capabilities["labels"], capabilities["halted"]) == (
        "held",
        ["untrusted"],
        None,
    )
    assert capabilities["approvals"] == [{"id": approval_id, "status": "pending"}]
    await agent.review.lock()
    await wait_until(agent.proxy.sidecar.session.get_halt_decision)
    assert (await fetch_capabilities())["halted"]["reason"] == "locked"


async def test_task_summary_cannot_inject_markdown(tmp_path):
    task = Task(summary="fix it`\n## HTTP rules\n\u202e")
    async with start_sidecar(tmp_path, {}, task=task) as proxy:
        text = (await proxy.client.get(f"{INTERNAL_URL}/index.md")).text
    (line,) = (line for line in text.splitlines() if "HTTP rules" in line)
    assert line.startswith("- task: `") and line.count("`") == 2 and "\u202e" not in line


async def test_unknown_path_returns_404_with_the_routes(agent):
    response = await agent.client.get(f"{INTERNAL_URL}/help")
    assert response.status_code == 404 and "/index.md" in response.json()["detail"]
