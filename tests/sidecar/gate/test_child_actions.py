"""An action inside an open connection, at the gate itself."""

import pytest

from outgate import events
from outgate.action import Action, Destination
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.client import ActionClient
from tests.support.sidecar import start_sidecar

ACTION = Action(Destination("tcp", "db.test", 5432))


class RecordingClient(ActionClient):
    def __init__(self):
        self.reasons = []

    def abort_action(self, refusal):
        self.reasons.append(refusal.reason)


@pytest.fixture
async def proxy(tmp_path):
    async with start_sidecar(tmp_path, {"tcp": [{"name": "db", "hosts": ["db.test:5432"], "class": "read"}]}) as proxy:
        yield proxy


async def get_outcomes(proxy):
    return [(outcome.intent, outcome.fault) for outcome in await proxy.get_events(events.Outcome)]


async def test_child_ends_no_later_than_its_parent_and_cannot_start_after_it(proxy):
    gate, client = proxy.sidecar.gate, RecordingClient()
    with await gate.admit(ACTION, client) as parent:
        with await gate.admit(ACTION, client, parent) as finished:
            pass
        abandoned = await gate.admit(ACTION, client, parent)
    assert await get_outcomes(proxy) == [(finished.seq, None), (abandoned.seq, "not-closed"), (parent.seq, None)]
    for method in (abandoned.send, abandoned.deliver):
        with pytest.raises(ActionRefusedError):
            method(b"data")
    with pytest.raises(ActionRefusedError):
        await gate.admit(ACTION, client, parent)
    assert len(await proxy.get_events(events.Intent)) == 3


async def test_stopping_a_parent_stops_its_children_but_not_the_reverse(proxy):
    gate, clients = proxy.sidecar.gate, [RecordingClient() for _ in range(3)]
    parent = await gate.admit(ACTION, clients[0])
    first, second = [await gate.admit(ACTION, client, parent) for client in clients[1:]]
    first.stop(ActionRefusedError(Reason.BUDGET_SPENT, ""))
    assert parent.deliver(b"data") == b"data"
    parent.stop(ActionRefusedError(Reason.LOCKED, ""))
    assert [client.reasons for client in clients] == [["locked"], ["budget-spent"], ["locked"]]
    assert await get_outcomes(proxy) == [(first.seq, "budget-spent"), (second.seq, "locked"), (parent.seq, "locked")]
