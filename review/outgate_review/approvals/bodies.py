"""Loads and decrypts the parts of a card that expire after `bodyRetention`: its body and its traced values."""

import msgspec
from msgspec.structs import replace

from outgate.trace import Trace
from outgate_review.context import ReviewContext
from outgate_review.db import approvals
from outgate_review.schemas import (
    ApprovalInfo,
    create_excerpt,
)

EXCERPT_BYTES = 16 * 2**10
"""Limit: The body shown on a card. Beyond it, the card links to the whole body."""


async def load_excerpts(context: ReviewContext, approval: ApprovalInfo) -> ApprovalInfo:
    """Return `approval` with the start of its body and the quotations of its trace, which are stored encrypted."""
    body = await load_body(context, approval)
    if approval.trace.values:
        async with context.database.read() as tx:
            ciphertext = await approvals.get_encrypted_trace(tx, approval.id)
        if plaintext := ciphertext and tx.root_keys.decrypt(f"trace {approval.id}", ciphertext):
            approval = replace(approval, trace=msgspec.json.decode(plaintext, type=Trace))
    return replace(approval, body=create_excerpt(body, EXCERPT_BYTES) if body else None)


async def load_body(context: ReviewContext, approval: ApprovalInfo) -> bytes | None:
    if not approval.body_size:
        return None
    async with context.database.read() as tx:
        ciphertext = await approvals.get_encrypted_body(tx, approval.id)
    return ciphertext and tx.root_keys.decrypt(approval.id, ciphertext)
