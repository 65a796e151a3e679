"""Approval through every channel, and locking and revocation of a running agent."""

import json
import re
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.cluster.cluster import poll_until
from tests.cluster.deployment import POLICY
from tests.cluster.production.services import BASTION, ON_CALL, ON_CALL_IN_SLACK, REVIEW, ROBOT, make_python_command
from tests.support.prerequisites import OUTGATE
from tests.support.review_browser import PHONE, launch_chromium, log_in
from tests.support.review_channels import get_slack_text, post_to_channel


@pytest.fixture(scope="module")
def agent(team, services):
    team.kubectl("create", "rolebinding", "on-call", "--clusterrole=outgate-approver", "--group=sre")
    team.apply_policy(
        vault={"role": team.name},
        credentials=[{"name": "deploy", "vault": {"mount": "ssh-client", "signRole": "deploy"}}],
        approvals={"channel": "on-call", "escalation": {"channel": "chat", "after": "100ms"}, "hold": "60s"},
        http=[
            team.make_rule("post", methods=["POST"], effect="approve", **{"class": "disclose"}),
            {"name": "streams", "hosts": [f"http://{ROBOT}:8080"], "upgrade": True, "class": "read"},
        ],
        ssh=[
            services.make_ssh_rule("look", "whoami", "sh /files/tick"),
            services.make_ssh_rule("change", "mkdir /tmp/*", effect="approve", **{"class": "write"}),
        ],
    )
    return team.launch_pods(team.make_pod(main={"image": services.image}))[0]


class Approvers:
    """One method per approval channel. All except `page` approve as the same user."""

    def __init__(self, services, external, browser):
        self._services, self._external, self._browser = services, external, browser

    def webhook(self, card):
        self._external.send_decision(card, "approve")

    def slack(self, card):
        slack = self._services.slack
        [message] = poll_until(lambda: [item for item in slack.messages if card["target"] in get_slack_text(item)])
        click = slack.sign_click(message, "approve", ON_CALL_IN_SLACK)
        assert self._services.run(post_to_channel, self._services.review, "chat", click)[0] == 200

    def page(self, card):
        async def click_approve():
            url = f"http://{REVIEW}/approvals/{card['id']}"
            page = await log_in(self._browser, url, "alice", proxy={"server": self._services.proxy}, **PHONE)
            assert card["target"] in await page.inner_text("main")
            async with page.expect_navigation():
                await page.get_by_role("button", name="Approve").click()
            await page.close()

        self._services.run(click_approve)

    def command(self, card, check=True):
        arguments = ("approvals", "approve", card["id"], f"--as={ON_CALL}", "--as-group=sre")
        return self._services.cluster.run(OUTGATE, *arguments, check=check)


@pytest.fixture(scope="module")
def approvers(services, external):
    with services.portal.wrap_async_context_manager(launch_chromium()) as browser:
        yield Approvers(services, external, browser)


@contextmanager
def hold_request(agent, external):
    """Yield a held request's card and an `is_pending` predicate. On exit, assert that it was sent exactly once."""
    path = f"/post/{secrets.token_hex(6)}"
    with ThreadPoolExecutor() as pool:
        response = pool.submit(agent.curl, "POST", f"https://api.test{path}")
        yield external.wait_for_approval(path), lambda: not response.done() and not external.get_received(path=path)
        assert response.result()[0] == 200
    assert len(poll_until(lambda: external.get_received(path=path))) == 1


def run_ssh(agent, command):
    return agent.run("ssh", "-n", f"deploy@{BASTION}", command, check=False)


def test_ssh_runs_an_allowed_command_with_a_certificate_from_vault_that_names_the_session(agent, team, services):
    result = run_ssh(agent, "whoami")
    assert (result.returncode, result.stdout, result.stderr) == (0, "deploy\n", "")
    session = team.get("pod/agent")["metadata"]["uid"]
    [login] = [line for line in services.bastion.read_log().splitlines() if f"ID outgate:{session} " in line]
    assert "Accepted publickey for deploy" in login
    assert "ED25519-CERT" in login


def test_ssh_is_refused_any_other_command(agent, services):
    result = run_ssh(agent, "whoami; mkdir /tmp/refused")
    assert (result.returncode, result.stdout) == (126, "")
    assert result.stderr.startswith("outgate: no-rule: ")
    assert "refused" not in services.bastion.run("ls", "/tmp").stdout


def test_ssh_waits_for_the_approval_of_a_command(agent, services, external):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_ssh, agent, "mkdir /tmp/approved")
        card = external.wait_for_approval("mkdir /tmp/approved")
        assert "approved" not in services.bastion.run("ls", "/tmp").stdout
        assert not running.done()
        external.send_decision(card, "approve")
    assert (running.result().returncode, running.result().stderr) == (
        0,
        f"outgate: waiting for approval {card['id']}\n",
    )
    assert services.bastion.run("stat", "--format=%U", "/tmp/approved").stdout == "deploy\n"


@pytest.mark.parametrize("channel", ["webhook", "slack", "page", "command"])
def test_approval_through_each_channel_releases_the_request(channel, agent, approvers, external):
    with hold_request(agent, external) as (card, is_pending):
        assert is_pending()
        getattr(approvers, channel)(card)


def test_one_user_in_three_channels_does_not_meet_a_quorum_of_two(agent, approvers, team, services, external):
    generation = team.get(POLICY)["metadata"]["generation"]
    team.patch(POLICY, {"spec": {"approvals": {"quorum": 2}}})
    metrics = ("curl", "-s", "http://127.0.0.1:14890/metrics")
    poll_until(
        lambda: re.search(rf"^outgate_policy_generation\S* {generation + 1}\b", agent.run(*metrics).stdout, re.M)
    )
    with hold_request(agent, external) as (card, is_pending):
        approvers.webhook(card)
        assert "already approved" in approvers.command(card, check=False).stderr
        approvers.slack(card)
        assert "already approved" in poll_until(lambda: services.slack.ephemeral_messages)[0]["text"]
        assert is_pending()
        approvers.page(card)
    votes = team.run_outgate("approvals", "show", card["id"])["votes"]
    assert [vote["by"] for vote in votes] == [ON_CALL, "alice@example.test"]


@pytest.mark.parametrize("reason", ["locked", "revoked"])
def test_lock_or_revocation_aborts_open_streams_within_a_second(reason, agent, team):
    session = team.get("pod/agent")["metadata"]["uid"]
    arguments = ("lock", f"{team.name}/agent") if reason == "locked" else ("sessions", "revoke", session)
    with agent.start(*make_python_command("streams", ROBOT, BASTION)) as streams:
        starts = json.loads(streams.stdout.readline())
        assert starts == {"ssh": "tick\n", "download": "HTTP/1.1 200", "websocket": "HTTP/1.1 101"}
        start_time = time.time()
        team.run_outgate(*arguments)
        end_time = time.time()
        ends = json.loads(streams.communicate(timeout=30)[0])
    assert all(start_time < end < end_time + 1 for end in ends.values()), (start_time, end_time, ends)
    assert agent.curl("GET", f"http://{ROBOT}:8080/")[:2] == (403, reason)
    if reason == "locked":
        team.run_outgate("unlock", f"{team.name}/agent")
        poll_until(lambda: agent.curl("GET", f"http://{ROBOT}:8080/")[0] == 404)
