"""Over SSH, sensitive data stays out of records, and data that a card does not show is not sent."""

import asyncio

from outgate import events


async def test_shell_output_is_not_recorded_in_a_sensitive_session(box):
    box.apply_rules(box.build_rule(anyCommand=True, labels=["sensitive"]))
    status, output, _ = await box.run_ssh(None, "-T", input=b"echo $((1111 * 7))\n")
    assert (status, output[-5:]) == (0, b"7777\n")
    assert [event.stream for event in await box.proxy.get_events(events.Transcribed)] == ["input", "note"]


async def test_approved_command_gets_a_fixed_terminal(box):
    box.apply_rules(box.build_rule(commands=["printenv TERM"], pty=True, effect="approve"))
    command = asyncio.create_task(box.run_ssh("printenv TERM", "-n", "-tt", env={"TERM": "customer-1234567"}))
    await box.review.submit_vote((await box.review.wait_for_card())["id"])
    assert (await command)[1].strip() == b"xterm"


async def test_signals_scan_environment_variables(box):
    box.apply_rules(box.build_rule(commands=["printenv NOTE"], env=["NOTE"], **{"class": "write"}))
    command = asyncio.create_task(box.run_ssh("printenv NOTE", "-n", "-o", "SetEnv=NOTE=ghp_" + "A1" * 18))
    card = await box.review.wait_for_card()
    await box.review.submit_vote(card["id"], "deny")
    assert (card["reason"], (await command)[0]) == ("signal", 126)
