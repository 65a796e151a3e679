"""Add a MAC to cards, notifications and logins.

Whoever can write to the database can also reset its schema version, and have this migration run again over forged
rows. It therefore authenticates only cards whose ciphertext an earlier release wrote, and encrypts them again under a
name that no earlier release used. Nothing distinguishes an old login from a forged one, so users log in again.
"""

import json

import sqlalchemy as sa
from alembic import context, op

revision = "0004"
down_revision = "0003"

_SELECT_CARDS = sa.text(
    "SELECT approvals.id, session, status, expires, comment, votes, exact, workload FROM approvals "
    "JOIN sessions ON sessions.id = session WHERE approvals.id > :after ORDER BY approvals.id LIMIT 32"
)
_UPDATE_CARD = sa.text("UPDATE approvals SET exact = :exact, mac = :mac WHERE id = :id")
_SELECT_NOTICES = sa.text("SELECT approval, channel, start FROM notices WHERE approval = :id")
_UPDATE_NOTICE = sa.text("UPDATE notices SET mac = :mac WHERE approval = :approval AND channel = :channel")


def upgrade() -> None:
    for table in ("approvals", "notices", "logins"):
        op.add_column(table, sa.Column("mac", sa.LargeBinary()))
    op.execute("DELETE FROM logins")
    connection, root_keys, after = op.get_bind(), context.config.attributes["root_keys"], ""
    while rows := connection.execute(_SELECT_CARDS, {"after": after}).all():
        after = rows[-1].id
        for *covered, ciphertext, workload_json in rows:
            id, session, status = covered[:3]
            if not (request := root_keys.decrypt(f"card {id}", ciphertext)):
                continue
            workload = json.loads(workload_json)
            identity = [workload[field] for field in ("namespace", "pod", "serviceAccount", "policy")]
            ciphertext = root_keys.encrypt(f"card {id} of {identity[0]} {session}", request)
            mac = root_keys.compute_mac("approvals", [*covered, *identity])
            connection.execute(_UPDATE_CARD, {"id": id, "exact": ciphertext, "mac": mac})
            for notice in connection.execute(_SELECT_NOTICES, {"id": id}).all() if status == "pending" else ():
                mac = root_keys.compute_mac("notices", list(notice))
                connection.execute(_UPDATE_NOTICE, {"mac": mac, "approval": id, "channel": notice.channel})
