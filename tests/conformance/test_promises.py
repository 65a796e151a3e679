"""The promises of docs/threat-model.md, by number, over every protocol in `DRIVERS`.

Promise 2 is about packet capture, which no protocol can affect.
"""

import asyncio
import errno
import logging
import os
import sqlite3
from contextlib import closing

import pytest

from outgate import events
from outgate.containment.response_history import ResponseHistory
from outgate.secret import Secret
from outgate_sidecar.credentials import grant_cache
from outgate_sidecar.gate import gate
from outgate_sidecar.session import state_file
from tests.conformance.drivers import DRIVERS
from tests.support.credentials import create_root_backend
from tests.support.prerequisites import wait_until
from tests.support.shop_database import PASSWORD
from tests.support.sidecar import SECRET
from tests.support.sshd import get_shared_sshd

ADDRESS = "ops@example.test"
SECRET_FRAGMENTS = [SECRET[:10], SECRET[-10:]]

authenticating_drivers = pytest.mark.parametrize(
    "driver", [name for name, driver in DRIVERS.items() if driver.authenticates], indirect=True
)


def find_secret_fragments(*values: object) -> list[str]:
    return [fragment for fragment in SECRET_FRAGMENTS if fragment in repr(values)]


def raise_bug(*_arguments):
    raise RuntimeError(f"a bug that quotes {SECRET}")


def raise_no_space(*_arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def wait_until_secret_is_known(deployment):
    await wait_until(lambda: SECRET.encode() not in deployment.proxy.sidecar.masks.mask(SECRET.encode()))


async def test_1_echoed_secret_reaches_no_agent_card_record_log_or_metric(driver, deployment, caplog):
    caplog.set_level(logging.DEBUG, "outgate_sidecar")
    driver.response = f"deployed with {SECRET} by {ADDRESS}".encode()
    await deployment.start()
    await wait_until_secret_is_known(deployment)
    await driver.perform_action()
    card = await deployment.send_mail(ADDRESS)

    masked = f"deployed with {'*' * len(SECRET)} by {ADDRESS}"
    assert masked.encode() in driver.agent_data
    assert masked in repr(card)
    records, metrics = await deployment.proxy.get_events(), list(deployment.proxy.sidecar.metrics.collect())
    assert find_secret_fragments(driver.agent_data, card, records, metrics, caplog.text) == []


@pytest.mark.parametrize("driver", ["tcp"], indirect=True)
@pytest.mark.parametrize("padding", [0, 140], ids=["inside the excerpt", "at the edge of the excerpt"])
async def test_1_secret_learned_after_the_response_reaches_no_card_or_record(driver, deployment, padding):
    late_secret = "l4te-s3cret-" + "9f8e7d6c5b4a" * 2
    driver.response = f"deployed with {late_secret} {'.' * padding} by {ADDRESS}".encode()
    await deployment.start()
    await driver.perform_action()
    assert driver.agent_data == driver.response

    deployment.proxy.sidecar.masks.add("rotated", Secret(late_secret.encode()))
    card = await deployment.send_mail(ADDRESS)
    assert "*" * 10 in repr(card)
    quoting_card = await deployment.send_mail(f"{late_secret}@example.test")
    await deployment.proxy.client.get(f"http://denied.test/{late_secret}")
    assert late_secret[-10:] not in repr([card, quoting_card, await deployment.proxy.get_events()])


async def test_3_action_without_a_rule_is_denied_and_recorded(driver, deployment):
    await deployment.start(hosts=["other.test:1"])
    await driver.perform_action()
    assert await deployment.get_refusal_reasons() == {"no-rule"}
    assert (driver.get_received_payloads(), await deployment.get_outcomes()) == ([], [])


async def test_3_bug_before_the_commit_is_denied_and_recorded(driver, deployment, monkeypatch, caplog):
    await deployment.start()
    monkeypatch.setattr(gate, "decide", raise_bug)
    await driver.perform_action()
    assert await deployment.get_refusal_reasons() == {"internal"}
    assert (driver.get_received_payloads(), await deployment.get_outcomes()) == ([], [])
    assert "RuntimeError" in caplog.text
    assert find_secret_fragments(driver.agent_data, await deployment.proxy.get_events(), caplog.text) == []


async def test_3_bug_after_the_commit_delivers_nothing_and_is_the_outcome(driver, deployment, monkeypatch, caplog):
    await deployment.start()
    monkeypatch.setattr(ResponseHistory, "add_chunk", raise_bug)
    await driver.perform_action()
    assert await deployment.get_faults() == {"internal"}
    assert driver.response[:8] not in driver.agent_data
    assert "RuntimeError" in caplog.text
    assert find_secret_fragments(driver.agent_data, await deployment.proxy.get_events(), caplog.text) == []


async def test_4_upstream_receives_the_recorded_action_under_the_current_policy(driver, deployment):
    await deployment.start()
    await driver.perform_action("evaluated")
    intent = (await deployment.proxy.get_events(events.Intent))[-1]
    assert driver.authority in intent.target
    assert ("evaluated" in repr(intent)) == driver.inspects_payload

    deployment.proxy.apply_policy(deployment.create_spec(effect="approve"))
    action = deployment.start_action("outdated")
    card = await deployment.review.wait_for_card()
    deployment.proxy.apply_policy(deployment.create_spec(hosts=["other.test:1"]))
    await deployment.review.submit_vote(card["id"])
    await action
    assert driver.get_received_payloads() == ["evaluated"]


@authenticating_drivers
async def test_4_unverified_upstream_receives_nothing(driver, deployment):
    await deployment.start(**driver.create_wrong_trust())
    await driver.perform_action()
    assert (driver.get_received_payloads(), await deployment.get_faults()) == ([], {"upstream-untrusted"})


async def test_5_one_approval_passes_one_of_two_identical_actions(driver, deployment):
    await deployment.start(effect="approve")
    actions = [deployment.start_action(), deployment.start_action()]
    card = await deployment.review.wait_for_card()
    assert driver.get_received_payloads() == []
    await deployment.review.submit_vote(card["id"])

    async def deny_until_finished():
        """An action that arrives after the approval was used gets a card of its own."""
        for pending in await deployment.review.list_pending():
            await deployment.review.submit_vote(pending["id"], "deny")
        return all(action.done() for action in actions)

    await wait_until(deny_until_finished)
    await asyncio.gather(*actions)
    assert driver.get_received_payloads() == ["first"]
    assert await deployment.get_refusal_reasons() in ({"approval-used"}, {"approval-denied"})


@pytest.mark.parametrize(("operation", "reason"), [("lock", "locked"), ("revoke_session", "revoked")])
async def test_6_lock_or_revocation_aborts_open_actions_and_denies_new_ones(driver, deployment, operation, reason):
    await deployment.start()
    action = await deployment.open_action()
    await getattr(deployment.review, operation)()
    await asyncio.wait_for(action, 20)
    await driver.perform_action("second")
    assert await deployment.get_faults() == await deployment.get_refusal_reasons() == {reason}
    assert driver.get_received_payloads() == ["first"]


@authenticating_drivers
async def test_6_sealed_vault_aborts_open_actions_and_denies_new_ones(driver, deployment, vault, monkeypatch):
    monkeypatch.setattr(grant_cache, "SEAL_CHECK_INTERVAL_SECONDS", 0.05)
    vault.put_secret("conformance", token=SECRET)
    vault.put_secret("shop", password=PASSWORD)
    vault.put_secret("ssh", private_key=get_shared_sshd().secrets["key"])
    await deployment.start(source=create_root_backend(vault))
    action = await deployment.open_action()
    with vault.sealed():
        await asyncio.wait_for(action, 20)
        await driver.perform_action("second")
    assert await deployment.get_faults() == await deployment.get_refusal_reasons() == {"credential-unavailable"}
    assert driver.get_received_payloads() == ["first"]


async def test_7_intent_is_durable_before_the_upstream_receives_and_has_one_outcome(driver, deployment):
    await deployment.start()
    await deployment.proxy.get_events()
    sidecar = deployment.proxy.sidecar
    with closing(sqlite3.connect(deployment.review.state / "review.db", check_same_thread=False)) as database:
        await asyncio.to_thread(database.execute, "BEGIN IMMEDIATE")  # Review can store nothing until this ends.
        action = deployment.start_action()
        await wait_until(lambda: any(context.decision.class_ == "write" for context in sidecar.gate.open_actions))
        await asyncio.sleep(0.2)
        assert driver.get_received_payloads() == []
    await action
    assert driver.get_received_payloads() == ["first"]
    assert driver.response in driver.agent_data
    assert any(outcome.received >= len(driver.response) for outcome in await deployment.get_outcomes())


async def test_7_action_that_cannot_be_recorded_is_not_sent(driver, deployment, monkeypatch):
    await deployment.start(budget={"write": 1})
    with monkeypatch.context() as patch:
        patch.setattr(deployment.proxy.sidecar.session.journal, "append", raise_no_space)
        await driver.perform_action("unrecorded")
    await driver.perform_action("recorded")
    assert driver.get_received_payloads() == ["recorded"]
    assert await deployment.get_refusal_reasons() == {"cannot-record"}


async def test_8_response_whose_label_cannot_be_saved_is_not_delivered(driver, deployment, monkeypatch):
    await deployment.start(labels=["sensitive"], trusted=True)
    with monkeypatch.context() as patch:
        patch.setattr(state_file, "write_atomically", raise_no_space)
        # The second action finds the label in memory already, and still not on disk.
        await driver.perform_action()
        await driver.perform_action()
    assert driver.response[:8] not in driver.agent_data
    assert "cannot-record" in await deployment.get_faults()

    await driver.perform_action()
    assert driver.response in driver.agent_data
    with closing(state_file.StateFile(driver.directory / "sidecar")) as saved:
        assert saved.load().labels == {"sensitive"}


async def test_8_labels_and_budgets_survive_a_crash(driver, deployment):
    policy_fields = {"labels": ["sensitive"], "budget": {"write": 1}}
    await deployment.start(**policy_fields)
    await driver.perform_action()
    await deployment.proxy.stop_without_closing_record()
    await deployment.proxy.start(deployment.create_spec(**policy_fields))

    await driver.perform_action("second")
    assert await deployment.get_refusal_reasons() == {"budget-spent"}
    assert driver.get_received_payloads() == ["first"]
    assert "sensitive-then-sink" in repr(await deployment.send_mail(ADDRESS))


async def test_8_byte_budget_aborts_an_action_and_sends_nothing_beyond_it(driver, deployment):
    await deployment.start(budget={"bytesOut": 4})
    await driver.perform_action()
    assert driver.get_received_payloads() == []
    assert "budget-spent" in await deployment.get_faults() | await deployment.get_refusal_reasons()
