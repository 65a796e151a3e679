"""Notifications are grouped into floods by task, on whichever pods it runs."""

from tests.review.shared_state.test_task_approvals import send_mail
from tests.review.shared_state.test_task_state import ISOLATED
from tests.review.shared_state.test_tasks import issue_token
from tests.support.prerequisites import wait_until
from tests.support.review_channels import post_to_channel


async def test_flood_of_one_task_on_two_pods_hides_no_other_task_and_stops_only_itself(team, receiver):
    review = await team.install.start_replica(channels=[{"name": "on-call", "floodAfter": 2, **receiver.settings}])
    spec = {"session": ISOLATED, "approvals": {"channel": "on-call"}}
    await team.first_replica.stop()
    pods = [await team.start_pod(name, review, **spec) for name in ("first", "second")]
    flooder, neighbour = [await issue_token(review) for _ in range(2)]
    for index in range(6):
        assert await send_mail(pods[index % 2], flooder, f"{index}@example.test") == "approval-pending"
    assert await send_mail(pods[0], neighbour) == "approval-pending"

    def count_events(event_type):
        return receiver.get_event_types().count(event_type)

    await wait_until(lambda: count_events("approval.pending") >= 3 and count_events("flood.started"))
    neighbour_card, last_card, *_ = await review.call_ok("GET", "/v1/approvals")
    assert (await post_to_channel(review.url, "on-call", receiver.sign_vote(last_card["id"], "stop")))[0] == 200
    await wait_until(lambda: count_events("flood.ended"))
    assert (count_events("approval.pending"), count_events("flood.started")) == (3, 1)
    assert [card["id"] for card in await review.call_ok("GET", "/v1/approvals")] == [neighbour_card["id"]]
    assert [await send_mail(pod, neighbour) for pod in pods] == ["approval-pending"] * 2
