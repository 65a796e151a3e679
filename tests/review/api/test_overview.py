import time

from outgate.trace import LabelSource
from outgate.wire.shared_state import JobState, UsageReport
from outgate_review.db.tables import approvals
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import make_card


@on_both_databases
async def test_overview_counts_permitted_cards_and_sessions_per_interval(install, review):
    own_sidecar, _, other_sidecar = (
        await review.connect_sidecar(),
        await review.connect_sidecar(policy="quiet"),
        await review.connect_sidecar("billing"),
    )
    await own_sidecar.send(UsageReport(ask=1, labels={"untrusted": LabelSource("a page")}, spent={}))
    await own_sidecar.receive_message(JobState, ask=1)
    await other_sidecar.submit_card(make_card())
    slow, old, _ = [await own_sidecar.submit_card(make_card()) for _ in range(3)]
    for id, decision, age in ((slow, "approve", 5 * 3600), (old, "deny", 3 * 86400)):
        await review.submit_vote(id, decision)
        async with review.database.write() as tx:
            created = time.time() - age
            await tx.execute(approvals.update().filter_by(id=id).values(created=created, settled=created + 200))
    install.auth.teams["alice"] = ["agents"]

    day, week = [await review.call_ok("GET", f"/v1/overview?period={period}") for period in ("24h", "7d")]
    assert {name: sum(counts) for name, counts in (day["cards"] | day["sessions"]).items() if any(counts)} == {
        "pending": 1,
        "approved": 1,
        "clean": 1,
        "labelled": 1,
    }
    step = ((await review.get_card(slow))["created"] - day["start"]) // day["step"]
    assert day["cards"]["approved"].index(1) == step
    assert (day["policies"], week["policies"]) == ({"agents/ci-fixer": 2}, {"agents/ci-fixer": 3})
    assert {name: count for name, count in week["answered"].items() if count} == {"under 5 min": 2}
