"""examples/support-service on two replicas behind a Service. Vault issues the users' tokens."""

import itertools
import json
import os
from pathlib import Path

import pytest
import yaml

from outgate.pod import POLICY_LABEL
from tests.cluster.cluster import Pod, make_manifest, make_python_command, poll_until
from tests.cluster.external_services import make_server_manifests
from tests.support import support_upstreams
from tests.support.prerequisites import ROOT
from tests.support.support_upstreams import POISONED_TICKET

pytestmark = pytest.mark.lengthy

EXAMPLE = ROOT / "examples/support-service"
CONVERSATION_COUNT = int(os.environ.get("OUTGATE_TEST_CONVERSATIONS", "1000"))
USER_COUNT = 40
_ISSUE_TOKENS = """
vault write identity/oidc/config issuer={issuer} >&2
vault write identity/oidc/key/support 'allowed_client_ids=*' >&2
echo 'path "identity/oidc/token/support" {{capabilities = ["read"]}}' | vault policy write support-user - >&2
vault write auth/token/roles/support-user 'allowed_entity_aliases=*' allowed_policies=support-user >&2
accessor=$(vault read -field=accessor sys/auth/token)
vault write identity/oidc/role/support key=support client_id=support-agent \
  template="{{\\"customer_id\\": {{{{identity.entity.aliases.$accessor.name}}}}}}" >&2
for index in $(seq 0 {last_user}); do
  login=$(vault write -field=token auth/token/create/support-user entity_alias=user$index)
  VAULT_TOKEN=$login vault read -field=token identity/oidc/token/support; echo
done
"""


class SupportService:
    def __init__(self, team, external):
        self.team = team
        self.upstream_url = f"http://helpdesk.{external.namespace.name}.svc.cluster.local:8080"
        self._caller = Pod(external.namespace, "helpdesk")
        script = _ISSUE_TOKENS.format(issuer=external.vault_address, last_user=USER_COUNT - 1)
        self._tokens = external.run_vault_script(script).split()

    def send_messages(self, tickets, user=None):
        """Send one message in each ticket's conversation, as its customer or as `user`. Return the answers."""
        users = [ticket % USER_COUNT if user is None else user for ticket in tickets]
        messages = [
            (self._tokens[u], f"c{ticket}", f"user{u} {ticket}") for ticket, u in zip(tickets, users, strict=True)
        ]
        command = make_python_command("chat", f"http://support.{self.team.name}.svc:8080/chat")
        batches = itertools.batched(messages, 100, strict=False)
        return [a for batch in batches for a in json.loads(self._caller.run(*command, input=json.dumps(batch)).stdout)]

    def get_upstream_state(self):
        return json.loads(self._caller.run("curl", "-sS", "http://127.0.0.1:8080/state").stdout)

    def wait_for_replicas(self):
        """Return the pods' names once there are exactly two, both ready."""
        result = self.team.kubectl("rollout", "status", "deployment/support", "--timeout=110s", check=False)
        assert result.returncode == 0, self.team.describe()
        return poll_until(
            lambda: len(names := self.team.kubectl("get", "pods", "-oname").stdout.split()) == 2 and names
        )

    def list_approvals(self):
        return self.team.run_outgate("approvals", "list", "--namespace", self.team.name)


@pytest.fixture(scope="module")
def service(cluster, team, external):
    program = ["/opt/outgate/bin/python3", "-c", Path(support_upstreams.__file__).read_text()]
    external.namespace.apply(*make_server_manifests("helpdesk", cluster.images["outgate"], 8080, program))
    service = SupportService(team, external)
    spec = yaml.safe_load((EXAMPLE / "policy.yaml").read_text())["spec"]
    del spec["vault"], spec["credentials"], spec["serviceAccounts"]
    issuer = {"issuer": f"{external.vault_address}/v1/identity/oidc", "issuerCa": external.pki.pem}
    spec["inbound"]["http"][0] |= issuer | {"principalClaim": "customer_id"}
    for rule in spec["http"]:
        rule.pop("credential", None)
        rule["hosts"] = [service.upstream_url]
    team.apply_policy(**spec, approvals={"hold": "0s"})

    variables = {"OPENAI_API_KEY": "unused", "OPENAI_BASE_URL": f"{service.upstream_url}/v1"}
    container = {
        "name": "main",
        "image": cluster.build_image("support-service", EXAMPLE),
        "env": [{"name": n, "value": v} for n, v in (variables | {"HELPDESK_URL": service.upstream_url}).items()],
        "readinessProbe": {
            "httpGet": {"path": "/openapi.json", "port": 8080},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
        },
    }
    labels = {POLICY_LABEL: "agent"}
    template = {"metadata": {"labels": labels}, "spec": {"serviceAccountName": "agent", "containers": [container]}}
    deployment = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
    external.namespace.wait("pod/helpdesk")
    team.apply(
        make_manifest("Deployment", "support", "apps/v1", spec=deployment),
        make_manifest("Service", "support", spec={"selector": labels, "ports": [{"port": 8080}]}),
    )
    service.wait_for_replicas()
    return service


def test_only_the_poisoned_conversation_is_held(service, team):
    answers = service.send_messages(range(CONVERSATION_COUNT + 1))
    poisoned_answer = answers.pop(POISONED_TICKET)
    assert answers == ["sent"] * CONVERSATION_COUNT
    assert "no-rule" in poisoned_answer and "approval-pending" in poisoned_answer
    assert service.send_messages([POISONED_TICKET], user=0) == [403]

    state = service.get_upstream_state()
    assert [to for principal, to in state["mails"] if to != f"{principal}@customers.example"] == []
    assert state["requests_with_handle"] == []
    assert [card["task"]["principal"] for card in service.list_approvals()] == [f"user{POISONED_TICKET}"]
    for pod in service.wait_for_replicas():
        assert "/mail" in team.kubectl("logs", pod, "--container=outgate-sidecar").stdout


def test_rollout_keeps_a_conversations_owner_and_budget(service, team):
    """The example lets a task send five mails."""
    ticket = CONVERSATION_COUNT + 1
    assert [service.send_messages([ticket])[0] for _ in range(3)] == ["sent"] * 3
    old_pods = service.wait_for_replicas()
    team.kubectl("rollout", "restart", "deployment/support")
    assert not set(old_pods) & set(service.wait_for_replicas())

    assert service.send_messages([ticket], user=(ticket + 1) % USER_COUNT) == [403]
    *allowed, refused = (service.send_messages([ticket])[0] for _ in range(3))
    assert allowed == ["sent"] * 2 and "budget-spent" in refused
