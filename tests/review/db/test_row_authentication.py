"""Write access to the database grants nothing, and a wrong root key damages nothing."""

import hashlib
import time

import pytest
import sqlalchemy as sa
from alembic import command, config

from outgate.events import ApprovalStatus
from outgate.task import Task
from outgate_review.db import history, notifications, tables
from outgate_review.errors import StartupError
from outgate_review.keys import RootKey, generate_key
from outgate_review.schemas import User, Vote, VoteType, Workload
from tests.support.records import make_read_intent
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import TRACE, LinkClosedError, make_card

FORGED_VOTE = Vote(by="bob", via="api", time=1.0, decision=VoteType.APPROVE, comment="")
OTHER_WORKLOAD = Workload(namespace="other", pod="one", service_account="ci-fixer", policy="ci-fixer")


async def execute_statement(review, statement):
    async with review.database.write() as tx:
        await tx.execute(statement)
        tx.topics.add("*")


@on_both_databases
async def test_inserted_or_edited_login_identifies_nobody(review):
    async def get_user(cookie):
        async with review.database.read() as tx:
            return await history.get_login_user(tx, cookie)

    async with review.database.write() as tx:
        await history.insert_login(tx, "real", User(name="alice"), 600)
        [row] = await tx.fetch_rows(sa.select(tables.logins))
    for cookie, mac in (("unsigned", None), ("copied", row.mac)):
        values = row._asdict() | {"hash": hashlib.sha256(cookie.encode()).hexdigest(), "mac": mac}
        await execute_statement(review, tables.logins.insert().values(values))
        assert await get_user(cookie) is None
    for change in ({"person": User(name="admin")}, {"drop_at": time.time() + 9999}):
        await execute_statement(review, tables.logins.update().filter_by(hash=row.hash).values(row._asdict()))
        assert await get_user("real") == User(name="alice")
        await execute_statement(review, tables.logins.update().values(change))
        assert await get_user("real") is None


@on_both_databases
async def test_edited_card_cannot_be_approved_or_read(review):
    sidecar = await review.connect_sidecar(pod="one")
    for statement in (
        tables.approvals.update().values(votes=(FORGED_VOTE,)),
        tables.approvals.update().values(expires=time.time() + 9999),
        tables.approvals.update().values(mac=None),
        tables.approvals.update().values(exact=b""),
        tables.sessions.update().values(workload=OTHER_WORKLOAD),
    ):
        id = await sidecar.submit_card(make_card({"quorum": 2}, body=b"secret", trace=TRACE))
        await execute_statement(review, statement)
        assert await review.submit_rejected_vote(id) == "late"
        card = await review.get_card(id)
        assert (card["target"], card["body"], card["votes"]) == ("(unreadable)", None, [])
        assert "cannot authenticate" in card["comment"]
    with pytest.raises(LinkClosedError, match="does not match"):
        await review.connect_sidecar(pod="one")


@on_both_databases
async def test_status_set_in_the_database_reaches_the_sidecar_as_expired(review):
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card())
    await execute_statement(review, tables.approvals.update().values(status="approved", votes=(FORGED_VOTE,)))
    assert (await sidecar.wait_for_answer(id)).status is ApprovalStatus.EXPIRED


async def test_edited_principal_does_not_let_the_principal_approve(review):
    sidecar = await review.connect_sidecar(task=Task(principal="alice"))
    await execute_statement(review, tables.sessions.update().values(task=Task(principal="bob")))
    id = await sidecar.submit_card(make_card({"excludePrincipal": True}))
    assert await review.submit_rejected_vote(id, user="alice") == "own-task"


async def test_edited_notification_does_not_let_a_channel_vote_early(review):
    id = await (await review.connect_sidecar()).submit_card(make_card())
    async with review.database.write() as tx:
        schedule = [(id, "first", time.time()), (id, "escalation", time.time() + 600)]
        await notifications.schedule_notifications(tx, schedule)
        await tx.execute(tables.notices.update().filter_by(channel="escalation").values(start=0))
        assert [await notifications.was_notified(tx, id, name) for name in ("first", "escalation")] == [True, False]


async def test_forged_rows_in_the_schema_of_an_earlier_release_are_not_authenticated(install, review, tmp_path):
    id = await (await review.connect_sidecar()).submit_card(make_card())
    async with review.database.write() as tx:
        await history.insert_login(tx, "forged", User(name="admin"), 600)
    await review.stop()
    current, install.database = install.database, tmp_path / "downgraded.db"
    engine = sa.create_engine(f"sqlite:///{install.database}")
    with engine.begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "outgate_review.db:migrations")
        command.upgrade(settings, "0002")
        connection.exec_driver_sql("ATTACH ? AS newer", (str(current),))
        for table in ("sessions", "approvals", "logins"):
            names = ", ".join(column["name"] for column in sa.inspect(connection).get_columns(table))
            connection.exec_driver_sql(f"INSERT INTO main.{table} SELECT {names} FROM newer.{table}")
        connection.exec_driver_sql("UPDATE main.approvals SET status = 'approved'")
    engine.dispose()
    review = await install.start_replica()
    assert (await review.get_card(id))["status"] == "expired"
    async with review.database.read() as tx:
        assert await history.get_login_user(tx, "forged") is None


@on_both_databases
async def test_wrong_root_key_stops_startup_and_a_rotated_key_opens_everything(install, tmp_path):
    (tmp_path / "old").write_text(generate_key())
    install.keys = RootKey((tmp_path / "old").read_text())
    review = await install.start_replica()
    sidecar = await review.connect_sidecar()
    await sidecar.record_events(*[make_read_intent()] * 30)
    id = await sidecar.submit_card(make_card(body=b"amount=40", trace=TRACE))
    expected = await review.get_card(id)
    await review.stop()
    install.keys = RootKey(generate_key())
    with pytest.raises(StartupError, match="another root key"):
        await install.start_replica()
    review = await install.start_replica(audit={"otherKeyFiles": [str(tmp_path / "old")]})
    assert len((await review.call_ok("GET", "/v1/records?rule=read"))["entries"]) == 30
    assert await review.get_card(id) == expected
    assert (await review.submit_vote(id))["status"] == "approved"
