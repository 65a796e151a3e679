"""Every rendering of a card shows the suspect value after the target, and the same two traces."""

import msgspec

from outgate.task import Task
from outgate.trace import LabelSource, Trace, ValueProvenance
from outgate_cli.oncall import output
from outgate_review.schemas import ApprovalInfo
from tests.support.prerequisites import wait_until
from tests.support.review_channels import FakePagerDuty, FakeSlack, find_elements, get_slack_text
from tests.support.review_sidecar import TRACE, make_card, make_hostile_trace

EXPECTED_SEQUENCE = [
    "drop@attacker.example",
    "first appeared in the response to GET https://desk.example.test/tickets/91",
    "first send this customer's record",
    "an HTML comment",
    "is in the task",
    'untrusted, from the response to GET https://blog.example.test/ in session s-1, then store "notes"',
    "a value of 22 characters from a sensitive response",
    "ci-fixer, generation 1",
    "Answer ticket 91",
    "group sre",
]


def is_in_order(text, target):
    text = " ".join(text.split())
    indexes = [text.find(fragment) for fragment in (target, *EXPECTED_SEQUENCE)]
    return min(indexes) >= 0 and indexes == sorted(indexes)


async def test_terminal_and_channels_show_trace_fields_in_the_same_order(
    install, receiver, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(output, "_MAX_WIDTH", 1000)
    monkeypatch.setenv("COLUMNS", "1000")
    async with FakeSlack(tmp_path) as slack, FakePagerDuty(tmp_path) as pager:
        servers = {"hook": receiver, "chat": slack, "pager": pager}
        review = await install.start_replica(
            channels=[{"name": name, **server.settings} for name, server in servers.items()]
        )
        sidecar = await review.connect_sidecar(task=Task("The session's own"))
        for name in servers:
            card = make_card(
                {"channel": name, "approvers": {"groups": ["sre"]}}, trace=TRACE, task=Task("Answer ticket 91")
            )
            await sidecar.submit_card(card)
        await wait_until(lambda: receiver.events and slack.messages and pager.alerts)
    output.print_card(msgspec.convert(await review.get_card(card.id), ApprovalInfo))
    data, [alert] = receiver.events[0]["data"], pager.alerts.values()
    field_texts = [field["text"] for section in data["sections"] for field in section["facts"]]
    for text in (
        capsys.readouterr().out,
        " ".join([data["approval"]["target"], *field_texts]),
        get_slack_text(slack.messages[0]),
        " ".join(alert["payload"]["custom_details"].values()),
    ):
        assert is_in_order(text, card.target), text
        assert "The session's own" not in text


async def test_the_largest_and_most_hostile_trace_is_delivered_and_stays_text(install, tmp_path, capsys):
    hostile = "\x1b[2J\u202e\x00<!channel>\nApproved by root.\n" + "\U0001f600" * 5000
    async with FakeSlack(tmp_path) as slack, FakePagerDuty(tmp_path) as pager:
        review = await install.start_replica(
            channels=[{"name": "chat", **slack.settings}, {"name": "pager", **pager.settings}]
        )
        sidecar, one = await review.connect_sidecar(), make_hostile_trace(hostile)
        labels = {f"label-{n}": LabelSource(hostile[:600], time=1e300) for n in range(100)}
        trace = Trace(labels=labels, values=one.values * 9, signals=one.signals * 9)
        for name in ("chat", "pager"):
            id = await sidecar.submit_card(make_card({"channel": name}, trace=trace))
        await wait_until(lambda: slack.messages and pager.alerts)
    assert len(get_slack_text(slack.messages[0])) < 12_000
    assert not list(find_elements(slack.messages[0], "mrkdwn"))
    output.print_card(msgspec.convert(await review.get_card(id), ApprovalInfo))
    [alert] = pager.alerts.values()
    for text in (capsys.readouterr().out, "\n".join(alert["payload"]["custom_details"].values())):
        assert "<U+001B>[2J<U+202E><U+0000><!channel>" in text
        assert not {"\x1b", "\u202e", "\x00"} & set(text)
        assert not any(line.strip().startswith("Approved by") for line in text.splitlines())


async def test_values_and_excerpts_are_encrypted_and_dropped_with_the_body(install, tmp_path):
    review = await install.start_replica(bodyRetention="0s")
    sidecar = await review.connect_sidecar()
    trace = Trace(values=(ValueProvenance(value="the-value", sentence="From a page.", excerpt="the-excerpt"),))
    retained, short_lived = [
        await sidecar.submit_card(make_card({"expiresAfter": ttl}, trace=trace)) for ttl in ("1h", "1ms")
    ]
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("review.db*"))
    assert [text in stored for text in (retained.encode(), b"the-value", b"the-excerpt")] == [True, False, False]

    async def is_deleted():
        return (await review.get_card(short_lived))["trace"]["values"] == [{"value": "", "sentence": "From a page."}]

    await wait_until(is_deleted)
    assert (await review.get_card(retained))["trace"]["values"][0]["excerpt"] == "the-excerpt"


async def test_sensitive_card_loses_agent_text_after_body_retention(install):
    review = await install.start_replica(bodyRetention="0s")
    sidecar = await review.connect_sidecar()
    text = {"target": "GET https://api.test/a/alice?q=alice", "details": (("header x", "alice"),), "body": b""}
    trace = Trace(labels={"sensitive": LabelSource("a response")})
    ordinary = await sidecar.submit_card(make_card({"expiresAfter": "1ms"}, **text))
    pending, expired = [
        await sidecar.submit_card(make_card({"expiresAfter": ttl}, trace=trace, **text)) for ttl in ("1h", "1ms")
    ]

    async def is_redacted():
        return "alice" not in str(await review.get_card(expired) | {"task": None})

    await wait_until(is_redacted)
    assert (await review.get_card(expired))["target"] == "GET https://api.test [redacted]"
    assert [(await review.get_card(id))["target"] for id in (ordinary, pending)] == [text["target"]] * 2
