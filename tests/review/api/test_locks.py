"""Several users' locks on one scope."""

from tests.support.review_replica import on_both_databases


async def change_lock(review, verb, user, **fields):
    locks = await review.call_ok("POST", f"/v1/{verb}", {"namespace": "agents", **fields}, user=user)
    return {lock["order"]["by"]: lock["order"]["comment"] for lock in locks}


@on_both_databases
async def test_scope_stays_locked_until_every_users_lock_is_lifted(review):
    await change_lock(review, "lock", "alice", comment="leak")
    assert await change_lock(review, "lock", "bob", comment="loop") == {"alice": "leak", "bob": "loop"}
    assert await change_lock(review, "unlock", "alice") == {"bob": "loop"}
    assert (await review.connect_sidecar()).status.locked
    assert (await review.call_api("POST", "/v1/unlock", {"namespace": "agents", "by": "alice"}))[0] == 404
    await change_lock(review, "lock", "alice", comment="leak")
    assert await change_lock(review, "unlock", "alice", by="bob") == {"alice": "leak"}
    assert await change_lock(review, "unlock", "carol") == {}


async def test_repeated_lock_is_recorded_only_if_its_comment_is_new(review):
    for comment, expected in (("leak", "leak"), ("leak", "leak"), ("", "leak"), ("loop", "loop")):
        assert await change_lock(review, "lock", "alice", comment=comment) == {"alice": expected}
    assert [entry["comment"] for entry in await review.call_ok("GET", "/v1/history")] == ["loop", "leak"]
