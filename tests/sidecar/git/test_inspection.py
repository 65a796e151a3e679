"""What a push contains decides whether it is held. Real git pushes to real servers, over SSH and HTTPS."""

import asyncio
import json
import random

import pytest

from outgate import events
from outgate_sidecar.git import spool
from outgate_sidecar.http import quotas
from tests.support.git_server import run_git

only_https = pytest.mark.parametrize("forge", ["https"], indirect=True)
WORKFLOW = ".github/workflows/x.yml"
KEY_BODY = "b3BlbnNzaC1rZXktdjEAAAAABG5vbmUAAAAEbm9uZQAAAAAAAAABAAAAMwAAAAtzc2gtZW"
PRIVATE_KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{KEY_BODY}\n".encode()
LONG_TEXT = b"".join(b"line %d\n" % number for number in range(500))


def commit_file(forge, name, data=b"on: push\n"):
    (forge.work_tree / name).parent.mkdir(parents=True, exist_ok=True)
    return forge.commit_file(data, name)


def push_directly(forge, refspec):
    run_git(forge.work_tree, "push", "-f", forge.bare_repository, refspec)


async def push(forge, refspec="HEAD:refs/heads/agent/x"):
    """Return None if the push passes unheld. Otherwise deny it, and return its card."""
    original_refs = forge.get_refs()
    pushing = asyncio.create_task(forge.run_git("push", "-f", forge.url, refspec))
    waiting = asyncio.create_task(forge.review.wait_for_card())
    await asyncio.wait([pushing, waiting], return_when=asyncio.FIRST_COMPLETED)
    if pushing.done():
        waiting.cancel()
        assert pushing.result()[0] == 0, pushing.result()[1]
        return None
    card = await forge.review.get_card(waiting.result()["id"])
    await forge.review.submit_vote(card["id"], "deny")
    assert (await pushing)[0] != 0 and forge.get_refs() == original_refs
    return json.dumps(card)


async def test_workflow_and_private_key_are_held_with_a_readable_card(forge):
    commit_file(forge, "file", LONG_TEXT)
    push_directly(forge, "HEAD:main")
    commit_file(forge, "file", LONG_TEXT.replace(b"line 250", b"edited"))
    commit_file(forge, "deploy_key", PRIVATE_KEY)
    commit_id = commit_file(forge, WORKFLOW)
    card = await push(forge)
    assert f"CI configuration: '{WORKFLOW}'" in card and "a private key in 'deploy_key'" in card
    assert f"{commit_id[:12]} change" in card and f"A '{WORKFLOW}'" in card and "-line 250\\n+edited" in card
    assert KEY_BODY not in card and "PACK" not in card


async def test_own_branch_can_be_rewritten_until_a_teammate_pushes_to_it(forge):
    forge.commit_file()
    assert await push(forge) is None
    run_git(forge.work_tree, "commit", "--amend", "-m", "amended")
    assert await push(forge) is None
    forge.commit_file(b"a teammate's work")
    push_directly(forge, "HEAD:agent/x")
    forge.commit_file(b"on top of it")
    assert await push(forge) is None
    run_git(forge.work_tree, "reset", "--hard", "HEAD~2")
    assert "discards commits that this task did not push" in await push(forge)
    forge.apply_rules(force=True)
    assert await push(forge) is None


async def test_unrelated_history_is_held(forge):
    run_git(forge.work_tree, "checkout", "--orphan", "private")
    forge.commit_file(b"private")
    assert "unrelated to the repository's" in await push(forge)


@only_https
@pytest.mark.parametrize("allows_filter", ["true", "false"])
async def test_moved_directory_and_commit_that_the_server_already_has_are_read(forge, allows_filter):
    run_git(forge.bare_repository, "config", "uploadpack.allowFilter", allows_filter)
    commit_file(forge, "docs/workflows/x.yml")
    assert await push(forge) is None
    run_git(forge.work_tree, "mv", "docs", ".github")
    run_git(forge.work_tree, "commit", "-m", "move")
    assert WORKFLOW in await push(forge)
    push_directly(forge, "HEAD:refs/pull/9/head")
    assert WORKFLOW in await push(forge, "HEAD:refs/heads/agent/y")


@pytest.mark.parametrize("allows_filter", ["true", "false"])
async def test_what_the_default_branch_has_is_not_a_change(forge, allows_filter):
    run_git(forge.bare_repository, "config", "uploadpack.allowFilter", allows_filter)
    run_git(forge.bare_repository, "update-ref", "-d", "refs/tags/v1")
    commit_file(forge, WORKFLOW)
    commit_file(forge, "fixture", PRIVATE_KEY)
    push_directly(forge, "HEAD:main")
    assert await push(forge, "HEAD:refs/heads/agent/old") is None, "a fast-forward with no new object"
    run_git(forge.bare_repository, "update-ref", "-d", "refs/heads/agent/old")
    newer = run_git(forge.bare_repository, "commit-tree", "-p", "main", "-m", "newer", "main^{tree}").strip()
    run_git(forge.bare_repository, "update-ref", "refs/heads/main", newer)
    commit_file(forge, "fixture", PRIVATE_KEY + b"# a comment\n")
    assert await push(forge) is None, "an outdated clone sends its whole history"


@only_https
async def test_paths_hold_other_changes_and_permit_only_the_ci_files_that_they_name(forge):
    commit_file(forge, WORKFLOW)
    forge.apply_rules(paths=["**"])
    assert "CI configuration" in await push(forge)
    forge.apply_rules(paths=["src/**", ".github/workflows/*.yml"], fetch=False)
    assert await push(forge) is None
    commit_file(forge, "setup.py")
    assert "does not list: 'setup.py'" in await push(forge)


@only_https
async def test_secret_in_a_message_or_removed_by_a_later_commit_is_held(forge):
    commit_file(forge, "key", PRIVATE_KEY)
    commit_file(forge, "key", b"")
    assert "a private key in 'key'" in await push(forge)
    run_git(forge.work_tree, "reset", "--hard", "HEAD~2")
    run_git(forge.work_tree, "commit", "--allow-empty", "-m", "ghp_" + "a1B2" * 9)
    assert "in a commit message" in await push(forge)
    assert not [event for event in await forge.proxy.get_events(events.Intent) if event.class_ == "write"]


async def test_push_over_the_size_limit_is_held_and_then_streamed(forge, monkeypatch):
    monkeypatch.setattr(spool, "MAX_PACK_BYTES", 2**20)
    monkeypatch.setattr(quotas, "MAX_SPOOLED_BYTES", 2**20)
    commit_id = forge.commit_file(random.Random(1).randbytes(8 * 2**20))
    pushing = asyncio.create_task(forge.run_git("push", forge.url, "HEAD:refs/heads/agent/x"))
    card = await forge.review.wait_for_card()
    assert "not read in full: it is larger than" in json.dumps(card) and commit_id not in forge.get_refs().values()
    await forge.review.submit_vote(card["id"])
    assert (await pushing)[0] == 0 and forge.get_refs()["refs/heads/agent/x"] == commit_id


@only_https
async def test_fetch_that_reads_a_push_is_recorded_before_it_is_sent_and_ends_on_a_lock(forge, monkeypatch):
    run_http_backend, fetch_started, fetch_released = forge.server._run_http_backend, asyncio.Event(), asyncio.Event()

    async def delay_fetch(request):
        if request.query.get("service") == "git-upload-pack":
            fetch_started.set()
            await fetch_released.wait()
        return await run_http_backend(request)

    monkeypatch.setattr(forge.server, "_run_http_backend", delay_fetch)
    forge.commit_file()
    pushing = asyncio.create_task(forge.run_git("push", forge.url, "HEAD:refs/heads/agent/x"))
    await fetch_started.wait()
    intent = (await forge.proxy.get_events(events.Intent))[-1]
    assert (intent.class_, intent.facts) == ("read", {"inspection": True})
    await forge.review.lock()
    assert "locked" in (await pushing)[1] and "refs/heads/agent/x" not in forge.get_refs()
    assert (await forge.proxy.get_events(events.Outcome))[-1].fault == "locked"
    fetch_released.set()
