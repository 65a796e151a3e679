"""`review`, `approvals`, `sessions`, `lock` and `unlock` against a local run."""

import asyncio
import json
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

from outgate import events
from outgate.events import ApprovalStatus
from outgate.wire import review as wire
from outgate_cli.main import main
from outgate_review.auth import LocalAuthProvider
from outgate_review.schemas import UnconfinedPods
from tests.support.prerequisites import OUTGATE
from tests.support.review import ReviewProcess
from tests.support.review_sidecar import FakeSidecar, make_card
from tests.support.sidecar import EmbeddedReview


async def invoke_outgate(*arguments):
    result = await asyncio.to_thread(CliRunner().invoke, main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


async def connect_sidecar(review):
    return await FakeSidecar().connect(review.url, Path(review.link.token_file).read_text())


async def test_commands_vote_lock_and_revoke_during_a_run_and_read_state_afterwards(tmp_path, monkeypatch):
    monkeypatch.setattr("outgate_cli.oncall.client.PAGE_SIZE", 1)

    async def run_command(*arguments):
        status, output = await invoke_outgate(*arguments, "--state", tmp_path)
        assert status == 0, output
        return json.loads(output) if "--json" in arguments else output

    async with ReviewProcess(tmp_path) as review:
        sidecar = await connect_sidecar(review)
        body = b"\x1b[2Jline\nApproved by root.\n" + b"x" * 20000
        first = await sidecar.submit_card(
            make_card({"approvers": {"groups": ["sre"]}}, body=body, target="GET /\x1b[2J")
        )
        second = await sidecar.submit_card(make_card())
        assert [approval["id"] for approval in await run_command("approvals", "list", "--json")] == [second, first]
        assert "GET /<U+001B>[2J" in await run_command("approvals", "list")
        card_text = await run_command("approvals", "show", first)
        assert "| <U+001B>[2Jline\n  | Approved by root.\n" in card_text
        assert f"All of it: outgate approvals show {first} --body" in card_text
        assert await run_command("approvals", "show", first, "--body") == body.decode()

        status, output = await invoke_outgate("approvals", "approve", first, "--state", tmp_path, "--as", "eve")
        assert (status, output) == (1, "Error: eve is not among the policy's approvers\n")
        await run_command("approvals", "approve", first, "--as", "bob", "--as-group", "sre")
        await run_command("approvals", "deny", second, "--as", "bob", "-m", "Not today.")
        assert await sidecar.wait_for_answer(first) == wire.ApprovalAnswer(first, ApprovalStatus.APPROVED, ("bob",))
        assert await sidecar.wait_for_answer(second) == wire.ApprovalAnswer(
            second, ApprovalStatus.DENIED, ("bob",), "Not today."
        )
        await sidecar.record_events(events.Intent("GET /", None, None, approval=first), events.Outcome(1, 204, 0, 0))

        for scope in ([], ["ci-fixer"], ["-n", "local"]):
            assert len(await run_command("lock", *scope, "--json")) == 1
            await sidecar.receive_message(wire.SessionStatus, locked=True)
            assert await run_command("unlock", *scope) == "No locks are in force.\n"
            await sidecar.receive_message(wire.SessionStatus, locked=False)
        await run_command("sessions", "revoke", sidecar.session, "-m", "Enough.")
        await sidecar.receive_message(wire.SessionStatus, revoked=True)
        await sidecar.close()
    assert review.process.returncode == 0
    assert await run_command("approvals", "list", "--json") == []
    assert len(await run_command("approvals", "list", "--all", "--json")) == 2
    assert "Approved by bob. Sent; status 204." in await run_command("approvals", "show", first)
    assert "revoked" in await run_command("sessions", "list")
    assert "Enough." in await run_command("sessions", "show", sidecar.session)


async def test_killed_review_resumes_session_and_second_process_starts_a_new_one(tmp_path):
    async with ReviewProcess(tmp_path) as review:
        before = await connect_sidecar(review)
        id = await before.submit_card(make_card())
        await before.record_events(events.Opened("ci-fixer", "1", 1))
        await review.kill()
        after = await connect_sidecar(await review.start())
        assert (after.session, after.seq, (await review.wait_for_card())["id"]) == (before.session, 1, id)

        pipe = asyncio.subprocess.PIPE
        other = await asyncio.create_subprocess_exec(OUTGATE, "review", "--state", tmp_path, stdin=pipe, stdout=pipe)
        link = json.loads(await other.stdout.readline())
        token = Path(link["tokenFile"])
        fresh = await FakeSidecar().connect(link["url"], token.read_text())
        assert (fresh.session != before.session, fresh.seq) == (True, 0)
        assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir() if file.suffix != ".pub"} == {0o600}
        other.terminate()
        await asyncio.gather(*(sidecar.close() for sidecar in (before, after, fresh)))
        assert (await other.wait(), token.exists()) == (0, False)
        other.stdin.close()


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["approvals", "list", "--state", "{tmp}"], 1, "holds no run"),
        (["approvals", "list", "--kubeconfig", "{tmp}/text"], 1, "cannot use the kubeconfig"),
        (["approvals", "show", "..", "--state", "{tmp}"], 2, "id"),
        (["lock"], 2, "or --all"),
        (["lock", "ci-fixer"], 2, "NAMESPACE/POLICY"),
        (["lock", "agents/"], 2, "NAMESPACE/POLICY"),
        (["unlock", "-n", ""], 2, "NAMESPACE/POLICY"),
        (["lock", "--all", "-n", "agents"], 2, "takes no policy"),
        (["review"], 2, "--config"),
    ],
)
async def test_invalid_arguments_report_their_cause(tmp_path, arguments, status, expected):
    (tmp_path / "text").write_text("not a kubeconfig")
    actual_status, output = await invoke_outgate(*(argument.format(tmp=tmp_path) for argument in arguments))
    assert (actual_status, expected in output) == (status, True), output


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("chanels: []", "unknown field `chanels`"),
        ("channels: [", "config:1: this is not valid YAML"),
        ("lease: 1m\r\nchannels: [\r\n", "config:2: this is not valid YAML"),
        ("url: https://a\nchannels: [a}\nlease: 1m\n", "config:2: this is not valid YAML"),
        ("channels: [{name: a}]", "exactly one of"),
        ("defaultChannel: a", '"a" is not in channels'),
        ("oidc: {issuer: 'https://a', clientId: a, clientSecretFile: a}", "needs url"),
        ("people: [{name: a, slack: U1}, {name: b, slack: U1}]", '"U1" stands for two people'),
        ("people: [{name: a}, {name: b, aliases: [A]}]", '"a" stands for two people'),
        ("lease: 0s", "lease"),
        ("channels: [{name: a, webhook: {url: 'https://a', secretFile: TMP/none}}]", "No such file"),
        ("channels: [{name: a, webhook: {url: 'https://a', secretFile: TMP/short}}]", "not a webhook secret"),
        ("\ufeffurl: https://a\r\n", "needs certFile"),
    ],
)
def test_a_bad_configuration_names_the_cause(tmp_path, config, expected):
    (tmp_path / "short").write_text("whsec_c2hvcnQ=")
    (tmp_path / "config").write_text(config.replace("TMP", str(tmp_path)))
    local = ["--state", str(tmp_path)] if "TMP" in config else []
    result = CliRunner().invoke(main, ["review", "--config", str(tmp_path / "config"), *local], catch_exceptions=False)
    assert (result.exit_code, expected in result.output) == (1, True), result.output


async def test_lock_names_the_pods_in_its_scope_that_have_no_sidecar(tmp_path, monkeypatch):
    async def list_unconfined_pods(_):
        return [UnconfinedPods(namespace=name, policy="agent", count=1, pods=(f"pod-{name}",)) for name in "ab"]

    monkeypatch.setattr(LocalAuthProvider, "list_unconfined_pods", list_unconfined_pods)
    async with EmbeddedReview(tmp_path):
        pass
    result = await asyncio.to_thread(CliRunner().invoke, main, ["lock", "a/agent", "--state", str(tmp_path)])
    assert "has not reached" in result.output and "pod-a" in result.output and "pod-b" not in result.output
