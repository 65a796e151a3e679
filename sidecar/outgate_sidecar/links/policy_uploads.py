"""The versions of the policy that review may not have yet."""

from collections import deque
from dataclasses import dataclass

from outgate.wire.policies import MAX_DOCUMENT_BYTES, PolicyUpload

MAX_PENDING_UPLOADS = 8
"""Limit: Versions of the policy that a sidecar holds while review is down. Beyond it, the oldest is not kept."""


@dataclass
class _PendingUpload:
    """`sent_after_seq` is the last record that preceded the message on the current connection, if it was sent."""

    message: PolicyUpload
    sent_after_seq: int | None = None


class PolicyUploadQueue:
    """Review handles a connection's messages in order, so the acknowledgement of a later record covers an upload."""

    def __init__(self) -> None:
        self._uploads: deque[_PendingUpload] = deque(maxlen=MAX_PENDING_UPLOADS)

    def add_document(self, document: bytes) -> None:
        if len(document) <= MAX_DOCUMENT_BYTES and all(item.message.document != document for item in self._uploads):
            self._uploads.append(_PendingUpload(PolicyUpload(document)))

    def take_unsent(self, sent_seq: int) -> PolicyUpload | None:
        for upload in self._uploads:
            if upload.sent_after_seq is None:
                upload.sent_after_seq = sent_seq
                return upload.message
        return None

    def release_stored(self, stored_seq: int) -> None:
        while self._uploads and (seq := self._uploads[0].sent_after_seq) is not None and seq < stored_seq:
            self._uploads.popleft()

    def mark_all_unsent(self) -> None:
        for upload in self._uploads:
            upload.sent_after_seq = None
