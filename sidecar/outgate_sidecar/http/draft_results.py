"""The result of a deferred request, and how a pod that did not send the request gets it."""

import asyncio
from time import monotonic

import msgspec

from outgate.containment.compiler import SENSITIVE
from outgate.events import ApprovalStatus
from outgate.wire.drafts import DraftQuery, DraftStatus
from outgate_sidecar.gate.approval_refusals import create_denied_refusal, create_expired_refusal
from outgate_sidecar.http.subrequest import SubrequestResult
from outgate_sidecar.links.drafts import DraftClient
from outgate_sidecar.session.session import Session

_MAX_POLL_SECONDS = 1.0


class UnknownOutcome(msgspec.Struct):
    """The approval was used, and no response was saved. The upstream may or may not have received the request."""


def encode_result(result: SubrequestResult | UnknownOutcome) -> bytes:
    return msgspec.msgpack.encode(result) if isinstance(result, SubrequestResult) else b""


def decode_result(data: bytes) -> SubrequestResult | UnknownOutcome:
    return msgspec.msgpack.decode(data, type=SubrequestResult) if data else UnknownOutcome()


class DraftFollower:
    """A follower keeps no state and never sends its own copy of the request, which no approver has seen."""

    def __init__(self, session: Session, drafts: DraftClient) -> None:
        self._session, self._drafts = session, drafts

    async def wait_for_status(self, approval_id: str, deadline: float) -> DraftStatus:
        """Poll until the request is resolved, or until the monotonic `deadline`. Raise if the session halts."""
        delay_seconds = 0.02
        while True:
            status = await self._drafts.fetch_status(DraftQuery(approval=approval_id))
            if halt_decision := self._session.get_halt_decision():
                raise halt_decision.to_error()
            if not status.is_unresolved or monotonic() >= deadline:
                return status
            await asyncio.sleep(min(delay_seconds, deadline - monotonic()))
            delay_seconds = min(2 * delay_seconds, _MAX_POLL_SECONDS)

    def accept_result(self, approval_id: str, status: DraftStatus) -> SubrequestResult | UnknownOutcome:
        """Add the response's labels durably, and return it. Raise `ActionRefusedError` if it was not approved."""
        session = self._session
        if status.status is ApprovalStatus.DENIED:
            raise create_denied_refusal(approval_id, status.comment)
        if status.result is None:
            raise create_expired_refusal(approval_id)
        if isinstance(result := decode_result(status.result), SubrequestResult):
            session.response_history.is_incomplete |= SENSITIVE in result.labels
            session.add_labels(result.labels)
            session.save_state()
        return result
