"""The shipped operations policy, and the credential that it takes from the pod's service account."""

from pathlib import Path

import pytest

from outgate.authoring import actions
from outgate.decide import decide
from outgate.loader.lint import lint_policy
from outgate.state import State
from outgate_operator.pods.sidecar_spec import build_volumes
from outgate_sidecar.credentials.backend_factories import create_empty_backend
from outgate_sidecar.credentials.kinds import service_account
from tests.support.policies import load_documents
from tests.support.sidecar import start_sidecar
from tests.support.vault import kubernetes_fixture  # noqa: F401

[DOCUMENT], _ = load_documents((Path(__file__).parents[2] / "examples/operations-agent.yaml").read_bytes())


def test_example_has_no_warning():
    assert lint_policy(DOCUMENT.policy) == []


@pytest.mark.parametrize(
    ("command", "expected_effect"),
    [
        ("systemctl status nginx 2>&1 | head -5", "allow"),
        ("tail /var/log/*.log", "allow"),
        ("sudo systemctl restart nginx", "approve"),
        ("find /var/log -exec sudo systemctl restart nginx ';'", "deny"),
    ],
)
def test_example_diagnoses_freely_and_restarts_with_approval(command, expected_effect):
    action = actions.build_command("deploy@web-1.example.com", command)
    assert decide(DOCUMENT.policy, State(), action, 0).effect == expected_effect


def test_api_token_is_projected_only_on_request():
    assert ["'kubernetes'" in str(build_volumes("a", with_api_token=value)) for value in (False, True)] == [False, True]


async def test_service_account_token_authenticates_without_vault(tmp_path, kubernetes, monkeypatch):
    (tmp_path / "token").write_text(kubernetes.issue_jwt("operator", "https://kubernetes.default.svc"))
    monkeypatch.setattr(service_account, "API_TOKEN_FILE", tmp_path / "token")
    rule = {
        "name": "cluster",
        "preset": "kubernetes-read/v2",
        "hosts": [kubernetes.address.removeprefix("https://")],
        "credential": "cluster",
        "upstreamCA": {"pem": kubernetes.pki.pem},
    }
    spec = {"credentials": [{"name": "cluster", "inject": {"serviceAccount": {}}}], "http": [rule]}
    async with start_sidecar(tmp_path, spec, backend=create_empty_backend()) as proxy:
        url = f"{kubernetes.address}/apis/authentication.k8s.io/v1/selfsubjectreviews"
        response = await proxy.client.post(url, json={})
    assert response.json()["status"]["userInfo"]["username"] == "system:serviceaccount:default:operator"
