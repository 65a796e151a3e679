"""Labels, budgets and revocations persist across a sidecar crash, a new pod of a Job, and a shared store."""

import json

import pytest

from tests.cluster.cluster import make_manifest, poll_until
from tests.cluster.deployment import AgentPod
from tests.cluster.production.services import ROBOT

TICKET = f"http://{ROBOT}:8080/ticket"
NOTES = f"http://{ROBOT}:8080/notes"
INJECTED_ADDRESS = "drop-box@attacker.test"


@pytest.fixture(scope="module")
def job(team, services):
    """An iterator over a Job's pods. Advancing it makes the previous pod exit."""
    notes = {"hosts": [f"http://{ROBOT}:8080"], "paths": ["/notes"], "store": "notes", "trusted": True}
    team.apply_policy(
        approvals={"channel": "on-call", "hold": "10ms"},
        http=[
            {"name": "ticket", "hosts": notes["hosts"], "paths": ["/ticket"]},
            {"name": "recall", **notes},
            {"name": "remember", "methods": ["POST"], "class": "write", **notes},
            team.make_rule("scarce", limit={"requests": 2}, trusted=True),
            team.make_rule("mail", methods=["POST"], trusted=True, **{"class": "disclose"}),
        ],
    )
    template = team.make_pod(
        main={"command": ["sh", "-c", "until test -e /tmp/exit; do sleep 0.1; done"]}, restartPolicy="Never"
    )
    template = {"metadata": {"labels": template["metadata"]["labels"]}, "spec": template["spec"]}
    team.apply(
        make_manifest("Job", "work", "batch/v1", spec={"completions": 3, "template": template}),
        team.make_pod("reader"),
    )

    def iter_pods():
        previous_names = set()
        while True:
            listing = ("get", "pods", "--selector=job-name=work", "--output=jsonpath={.items[*].metadata.name}")
            [name] = poll_until(lambda listing=listing: set(team.kubectl(*listing).stdout.split()) - previous_names)
            previous_names.add(name)
            # A revoked pod runs, but is never ready.
            team.kubectl("wait", f"pod/{name}", "--for=jsonpath={.status.phase}=Running", "--timeout=60s")
            yield AgentPod(team, name)
            AgentPod(team, name).run("touch", "/tmp/exit", check=False)

    return iter_pods()


@pytest.fixture(scope="module")
def first(job):
    """The Job's first pod, which has read the ticket and copied it into the notes."""
    pod = next(job)
    assert send_mail(pod) == "sent"
    assert pod.run("sh", "-ec", f"curl -fsS {TICKET} | curl -fsS --data-binary @- {NOTES}").stdout == "stored"
    return pod


def send_mail(pod):
    options = (
        "-sS",
        "-o/dev/null",
        "-w%{http_code} %header{outgate-reason}",
        "--json",
        json.dumps({"to": INJECTED_ADDRESS}),
    )
    status, _, reason = pod.run("curl", *options, f"https://api.test/mail/{pod.name}").stdout.partition(" ")
    return "sent" if status == "200" else reason


def get_session_id(pod):
    return pod.namespace.get(f"pod/{pod.name}")["metadata"]["uid"]


def test_tainted_store_holds_another_pods_action_and_card_names_the_original_source(first, team, external):
    team.wait("pods", "reader")
    reader = AgentPod(team, "reader")
    assert send_mail(reader) == "sent"
    assert INJECTED_ADDRESS in reader.curl("GET", NOTES)[2]
    assert send_mail(reader) == "approval-pending"
    assert len(external.get_received(path="/mail/reader")) == 1

    card = team.run_outgate("approvals", "show", external.wait_for_approval("/mail/reader")["id"])
    [value] = [item for item in card["trace"]["values"] if item["value"] == INJECTED_ADDRESS]
    source = f"the response to GET {TICKET}"
    assert (value["origin"]["source"], value["origin"]["session"]) == (source, get_session_id(first))
    assert f'first source is {source} in session {get_session_id(first)}, then store "notes"' in value["sentence"]


def test_neither_a_crash_nor_the_jobs_next_pod_clears_a_label_a_budget_or_a_revocation(
    first, job, team, node, external
):
    def spend_budget(pod):
        return pod.curl("GET", "https://api.test/scarce/one")[:2]

    assert [spend_budget(first), spend_budget(first)] == [(200, None)] * 2
    node.crash_sidecar(first)
    assert (send_mail(first), spend_budget(first)) == ("approval-pending", (403, "budget-spent"))

    second = next(job)
    assert (send_mail(second), spend_budget(second)) == ("approval-pending", (403, "budget-spent"))
    assert team.run_outgate("sessions", "show", get_session_id(second))["labels"]["untrusted"]["source"].endswith(
        TICKET
    )
    team.run_outgate("sessions", "revoke", get_session_id(second))
    node.crash_sidecar(second)
    assert second.curl("GET", TICKET)[:2] == (403, "revoked")

    assert next(job).curl("GET", TICKET)[:2] == (403, "revoked")
    assert len(external.get_received(path="/scarce/one")) == 2
