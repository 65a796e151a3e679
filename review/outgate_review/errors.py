"""Review's exceptions, and the HTTP status of each error reason."""

from enum import StrEnum
from typing import assert_never


class ErrorReason(StrEnum):
    MALFORMED = "malformed"
    UNAUTHENTICATED = "unauthenticated"
    FORGED = "forged"
    FORBIDDEN = "forbidden"
    NOT_APPROVER = "not-approver"
    OWN_TASK = "own-task"
    NOT_FOUND = "not-found"
    REPLAYED = "replayed"
    REPEATED = "repeated"
    SETTLED = "settled"
    LATE = "late"
    GONE = "gone"
    UNAVAILABLE = "unavailable"

    @property
    def status(self) -> int:
        match self:
            case ErrorReason.MALFORMED:
                return 400
            case ErrorReason.UNAUTHENTICATED | ErrorReason.FORGED:
                return 401
            case ErrorReason.FORBIDDEN | ErrorReason.NOT_APPROVER | ErrorReason.OWN_TASK:
                return 403
            case ErrorReason.NOT_FOUND:
                return 404
            case ErrorReason.REPLAYED | ErrorReason.REPEATED | ErrorReason.SETTLED:
                return 409
            case ErrorReason.LATE | ErrorReason.GONE:
                return 410
            case ErrorReason.UNAVAILABLE:
                return 503
        assert_never(self)


class RequestError(Exception):
    """A refused request. `detail` is sent to the client."""

    def __init__(self, reason: ErrorReason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


class StartupError(Exception):
    """Invalid configuration. The message names the cause and the fix."""
