"""The queries that match text inside JSON columns, whose SQL differs between the databases."""

import math
import time

from msgspec.structs import replace

from outgate import events
from outgate.task import Task
from outgate.wire import review as wire
from outgate_review.db import history, session_search
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import make_card


@on_both_databases
async def test_sessions_history_and_answers_are_found_by_their_fields_and_not_by_comments(install, review):
    install.auth.teams["bob"] = ["agents"]
    sidecar = await review.connect_sidecar(pod="desk-1", task=Task("Refund order 7"))
    await review.connect_sidecar(pod="desk-12")
    await review.submit_vote(await sidecar.submit_card(make_card()), "deny")
    await review.submit_vote(await sidecar.submit_card(make_card({"quorum": 2})), comment='"decision":"deny"')
    [before] = [item["lastActive"] for item in await review.list_sessions() if item["id"] == "desk-1"]
    await review.lock()
    await sidecar.send(replace(sidecar.seal_events(events.Restricted(True, False)), is_passive=True))
    await sidecar.receive_message(wire.RecordsAck, seq=1)
    assert (await review.call_api("POST", "/v1/unlock", {"namespace": ""}, user="bob"))[0] == 403
    async with review.database.read() as tx:
        [session], _ = await session_search.search_sessions(tx, None, "REFUND locked", math.inf)
        assert (session.id, session.records, session.last_active) == ("desk-1", 1, before)
        assert await session_search.find_by_pod_names(tx, None, ["agents/desk-1"]) == {"desk-1": {"agents/desk-1"}}
        assert await history.find_nearest_entry(tx, ["unlock everything"], time.time()) is None
    assert (await review.call_ok("GET", "/v1/history", user="bob"))[0]["did"] == "lock everything"
    assert sum((await review.call_ok("GET", "/v1/overview"))["answered"].values()) == 1
