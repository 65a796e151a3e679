"""An action's own response makes the session untrusted. That must not abort the action, or hold it a second time."""

import asyncio

import pytest

from outgate import events
from tests.sidecar.git.conftest import (
    AGENT_PERMISSIONS,
    KEY,
    TOKEN,
    forge,  # noqa: F401
    originals,  # noqa: F401
)
from tests.support.sshd import box_fixture  # noqa: F401

SLOW = "sh -c 'echo started; sleep 0.1; echo finished'"


async def test_first_destructive_command_is_not_held_and_the_next_is_held_once(box):
    box.apply_rules(box.build_rule(commands=[SLOW], class_="destructive"))
    assert (await box.run_ssh(SLOW))[:2] == (0, b"started\nfinished\n")
    assert await box.proxy.get_events(events.Held) == []

    second = asyncio.create_task(box.run_ssh(SLOW))
    await box.review.submit_vote((await box.review.wait_for_card())["id"])
    assert (await second)[:2] == (0, b"started\nfinished\n")
    assert len(await box.proxy.get_events(events.Held)) == 1


async def test_interactive_command_is_held_once_before_it_starts(box):
    box.apply_rules(box.build_rule(commands=["cat"], stdin=True, class_="disclose"))
    running = asyncio.create_task(box.run_ssh("cat", input=b"x" * 500_000))
    await box.review.submit_vote((await box.review.wait_for_card())["id"])
    assert (await running)[:2] == (0, b"x" * 500_000)
    assert len(await box.proxy.get_events(events.Held)) == 1


@pytest.mark.parametrize("trusted", [False, True])
async def test_disclosing_push_is_held_once_after_an_untrusted_ref_advertisement(forge, trusted):  # noqa: F811
    ssh, http = (
        rule | {"class": "disclose", "trusted": trusted} for rule in forge.build_rules("git", AGENT_PERMISSIONS)
    )
    forge.box.apply_rules(ssh, http=[http], credentials=[KEY, TOKEN])
    commit = forge.commit_file()
    push = asyncio.create_task(forge.run_git("push", forge.url, "HEAD:refs/heads/agent/x"))
    if not trusted:
        await forge.review.submit_vote((await forge.review.wait_for_card())["id"])
    status, output = await push
    assert (status, forge.get_refs().get("refs/heads/agent/x")) == (0, commit), output
    assert len(await forge.proxy.get_events(events.Held)) == (not trusted)
