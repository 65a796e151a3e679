"""Explains why an approved action has not been sent, where its sidecar has recorded nothing about it.

The cause is derived at each read and never stored, because a lock can be lifted and a late record can still arrive.
"""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from outgate.events import ApprovalStatus
from outgate.model.base import parse_duration
from outgate_review.db import sessions, tasks
from outgate_review.db.database import Transaction
from outgate_review.schemas import ApprovalInfo, UnsentCause


async def add_unsent_causes(tx: Transaction, approvals: Sequence[ApprovalInfo]) -> list[ApprovalInfo]:
    unsent = [item for item in approvals if item.status is ApprovalStatus.APPROVED and not item.fate]
    if not unsent:
        return list(approvals)
    locks = await sessions.list_locks(tx)
    revoked_sessions = await sessions.find_revoked(tx, {item.sender or item.session for item in unsent})
    causes: dict[str, UnsentCause] = {}
    for item in unsent:
        if item.isolated_task and (await tasks.get_status(tx, item.isolated_task))[0] != "active":
            causes[item.id] = "task-stopped"
        elif (item.sender or item.session) in revoked_sessions:
            causes[item.id] = "revoked"
        elif time.time() > (item.settled or 0) + parse_duration(item.terms.expires_after):
            causes[item.id] = "lapsed"
        elif any(lock.scope.matches_workload(item.workload) for lock in locks):
            causes[item.id] = "locked"
    return [replace(item, unsent_cause=causes.get(item.id)) for item in approvals]
