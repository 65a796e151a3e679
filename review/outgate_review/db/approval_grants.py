"""Queries for approval grants. A grant's state is encrypted with its scope, so a forged or moved row covers nothing."""

import time

import msgspec
import sqlalchemy as sa

from outgate_review.db import notifications
from outgate_review.db.database import Transaction
from outgate_review.db.tables import approval_grants
from outgate_review.schemas import GrantStatus

STATUS_COLUMNS = approval_grants.c.scope.label("grant_scope"), approval_grants.c.encrypted.label("grant_encrypted")


async def save_grant(tx: Transaction, approval_id: str, scope: str, status: GrantStatus) -> None:
    values = {
        "usable_until": status.expires if status.is_usable else 0,
        "encrypted": tx.root_keys.encrypt(_get_key_name(approval_id, scope), msgspec.json.encode(status)),
    }
    if not await tx.insert_if_absent(approval_grants, approval=approval_id, scope=scope, **values):
        await tx.execute(approval_grants.update().filter_by(approval=approval_id).values(values))
    await notifications.schedule_updates(tx, approval_id)


async def list_usable(tx: Transaction, scope: str) -> list[str]:
    """Return the ids of the approvals whose grants may cover `scope`, oldest first."""
    query = sa.select(approval_grants.c.approval).filter_by(scope=scope)
    query = query.where(approval_grants.c.usable_until > time.time()).order_by(approval_grants.c.usable_until)
    return [row.approval for row in await tx.fetch_rows(query)]


async def lock_grant(tx: Transaction, approval_id: str, scope: str) -> GrantStatus | None:
    query = sa.select(approval_grants.c.encrypted).filter_by(approval=approval_id).with_for_update()
    return decrypt_status(tx, approval_id, scope, await tx.fetch_scalar(bytes, query))


def decrypt_status(tx: Transaction, approval_id: str, scope: str, encrypted: bytes | None) -> GrantStatus | None:
    plaintext = encrypted and tx.root_keys.decrypt(_get_key_name(approval_id, scope), encrypted)
    return msgspec.json.decode(plaintext, type=GrantStatus) if plaintext else None


def _get_key_name(approval_id: str, scope: str) -> str:
    return f"grant {approval_id} for {scope}"
