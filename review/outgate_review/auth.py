"""The interface for authenticating sidecars and users and for authorizing users, and its local-mode implementation."""

import hashlib
import hmac
from enum import Enum
from typing import Protocol

import msgspec

from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import UnconfinedPods, User, Workload

TICKET_HEADER = "Outgate-Ticket"
TICKET_TTL_SECONDS = 300
"""Limit: The lifetime of an API ticket, and of a single-use login request. After it, review answers `401`."""
LOGIN_SIGNER = "outgate.dev/review"
LOCAL_NAMESPACE = "local"


def get_login_request_name(secret: str) -> str:
    return "outgate-login-" + hashlib.sha256(secret.encode()).hexdigest()


class Permission(Enum):
    """An RBAC verb, and a resource in the group outgate.dev."""

    GET_APPROVALS = "get", "approvals"
    ANSWER = "answer", "approvals"
    GET_SESSIONS = "get", "sessions"
    REVOKE = "revoke", "sessions"
    READ_RECORDS = "get", "records"
    EXPORT_RECORDS = "export", "records"
    GET_LOCKS = "get", "locks"
    LOCK = "lock", "locks"
    UNLOCK = "unlock", "locks"
    GET_STORES = "get", "stores"
    REVIEW_STORES = "review", "stores"
    ISSUE_TASKS = "issue", "tasks"


class AuthenticatedPod(msgspec.Struct, frozen=True):
    """`job` is equal for the pods of one Job. An empty `workload.policy` permits any policy."""

    session: str
    job: str
    workload: Workload


class AuthProvider(Protocol):
    async def authenticate_pod(self, token: str) -> AuthenticatedPod:
        """Return the pod that `token` is bound to, or raise `RequestError`."""

    async def get_images(self, session: str, workload: Workload) -> tuple[str, ...]:
        """Return the pod's images, with the digests that are known so far."""

    async def is_pod_terminated(self, session: str, workload: Workload) -> bool:
        """Return whether the pod has finished or been deleted, so that its sidecar cannot run again."""

    async def list_unconfined_pods(self) -> list[UnconfinedPods]:
        """Return the pods without a sidecar that the operator has reported, by policy."""

    async def authenticate_user(self, secret: str) -> User:
        """Return the creator of the login request that `secret` identifies. Each request can be used once."""

    async def has_permission(self, user: User, permission: Permission, namespace: str) -> bool:
        """Return whether `user` has `permission` in `namespace`, or cluster-wide if that is empty."""


class LocalAuthProvider:
    """Local mode, with one session. A ticket proves read access to the state directory, so it permits everything."""

    def __init__(self, token: str | None, user: str) -> None:
        self._token = token
        self._user = user

    async def authenticate_pod(self, token: str) -> AuthenticatedPod:
        if not self._token or not hmac.compare_digest(token.encode(errors="replace"), self._token.encode()):
            raise RequestError(ErrorReason.UNAUTHENTICATED, "the token does not belong to this run")
        session = hashlib.sha256(token.encode()).hexdigest()[:12]
        return AuthenticatedPod(
            session, session, Workload(namespace=LOCAL_NAMESPACE, pod=session, service_account=self._user, policy="")
        )

    async def get_images(self, session: str, workload: Workload) -> tuple[str, ...]:
        return ()

    async def is_pod_terminated(self, session: str, workload: Workload) -> bool:
        return True

    async def list_unconfined_pods(self) -> list[UnconfinedPods]:
        return []

    async def authenticate_user(self, secret: str) -> User:
        raise RequestError(ErrorReason.UNAUTHENTICATED, "local mode has no cluster to authenticate you; use --state")

    async def has_permission(self, user: User, permission: Permission, namespace: str) -> bool:
        return True
