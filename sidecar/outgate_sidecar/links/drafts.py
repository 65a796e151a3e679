"""Requests to review about deferred requests. `outgate.wire.drafts` describes the protocol."""

import asyncio
from contextlib import suppress

from outgate.reasons import ActionRefusedError
from outgate.wire import drafts as wire
from outgate_sidecar.links.task_link import TaskLink

_RETRY_DELAY_SECONDS = 0.2


class DraftClient:
    """`claimed_ids` are the approvals that this process has claimed, until the queue has resolved them."""

    def __init__(self, link: TaskLink) -> None:
        self.claimed_ids: set[str] = set()
        self._link = link

    async def fetch_status(self, query: wire.DraftQuery) -> wire.DraftStatus:
        """Raise `ActionRefusedError` if review is unavailable."""
        return await self._link.send_request(query, wire.DraftStatus)

    async def claim_draft(self, approval_id: str, intent_seq: int | None = None) -> wire.DraftStatus:
        status = await self.send_with_retry(wire.DraftClaim(approval=approval_id, intent=intent_seq))
        if status.is_granted:
            self.claimed_ids.add(approval_id)
        return status

    async def send_with_retry(self, request: wire.FromSidecar) -> wire.DraftStatus:
        """Wait for as long as review is unavailable. Each request is idempotent."""
        while True:
            with suppress(ActionRefusedError):
                return await self._link.send_request(request, wire.DraftStatus)
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
