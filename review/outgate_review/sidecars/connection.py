"""The state of one sidecar's connection, shared by the handler that receives and the publishers that send."""

import asyncio

import msgspec

from outgate.task import Task
from outgate.wire import drafts, shared_state, task_state
from outgate.wire.review import FromReview
from outgate_review.schemas import SessionInfo
from outgate_review.sidecars.ingest import ChainCursor

_MAX_QUEUED_MESSAGES = 4096
"""Limit: Messages from review that a sidecar has not read. Beyond it, the link is closed."""


class PingFrame(msgspec.Struct, frozen=True):
    """A WebSocket Ping frame. A sidecar of any release echoes it once it has handled every earlier message.

    The Pong for a Ping that follows a `SessionStatus` therefore acknowledges a lock, without a new message type.
    """

    payload: bytes


type _OutgoingMessage = FromReview | drafts.DraftStatus | shared_state.FromReview | task_state.FromReview | PingFrame


class SidecarConnection:
    """The state and send queue of one sidecar's connection. A None in the queue closes the connection."""

    def __init__(self, session: SessionInfo, job: str | None, task: Task, cursor: ChainCursor) -> None:
        self.session_at_registration = session
        self.workload = session.workload
        self.job = job
        self.task = task
        self.cursor = cursor
        self.pending_approvals: set[str] = set()
        self.accepts_drafts = False
        # When this sidecar was given each approved deferred request, in monotonic time.
        self.draft_offer_times: dict[str, float] = {}
        self.sent_status: tuple[bool, bool] | None = None
        self.order_time: float | None = None
        self.is_over_quota = False
        self.first_status_sent = asyncio.Event()
        self.send_queue: asyncio.Queue[_OutgoingMessage | None] = asyncio.Queue()

    def send(self, message: _OutgoingMessage) -> None:
        if self.send_queue.qsize() <= _MAX_QUEUED_MESSAGES:
            self.send_queue.put_nowait(message if self.send_queue.qsize() < _MAX_QUEUED_MESSAGES else None)
