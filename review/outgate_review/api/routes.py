"""The API's routes. Routing, validation and the OpenAPI document are all derived from the handlers' signatures."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta

from outgate.events import ApprovalStatus
from outgate.records.entries import JournalName
from outgate.records.search import SearchQuery, Timestamp
from outgate.wire import MAX_MESSAGE_BYTES
from outgate.wire.policies import PolicyDocument
from outgate.wire.review import Records
from outgate_review.api import records, stores, tasks
from outgate_review.api.operations import UserOperations
from outgate_review.api.overview import Period, build_overview
from outgate_review.auth import TICKET_HEADER, TICKET_TTL_SECONDS
from outgate_review.authorization import Caller
from outgate_review.context import ReviewContext
from outgate_review.db.blocks import SessionSelection
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import (
    PAGE_SIZE,
    ApiModel,
    ApprovalInfo,
    CommentRequest,
    ExportPage,
    HistoryEntry,
    ImportResult,
    KubernetesName,
    Lock,
    LockRequest,
    LoginProof,
    Overview,
    PolicyVersion,
    SearchResult,
    SessionInfo,
    StoreDetail,
    StoreReviewRequest,
    StoreSummary,
    TaskInfo,
    TaskTokenRequest,
    TaskTokenResponse,
    TicketResponse,
    Timeline,
    UnlockRequest,
    User,
    VoteRequest,
)
from outgate_review.web import create_download_response, create_json_response, parse_fields, parse_json


class ApiOperation(msgspec.Struct, frozen=True):
    """A route. `handler` declares path parameters, `query`, `body`, and either `operations` or `context`.

    A handler that takes `operations` requires a ticket. Its docstring is the OpenAPI summary.
    """

    method: str
    path: str
    operation_id: str
    handler: Callable[..., Awaitable[Any]]
    types: dict[str, Any]


OPERATIONS: list[ApiOperation] = []


def _register_operation[Serve: Callable[..., Awaitable[Any]]](
    method: str, path: str, operation_id: str
) -> Callable[[Serve], Serve]:
    def register(handler: Serve) -> Serve:
        OPERATIONS.append(ApiOperation(method, path, operation_id, handler, get_type_hints(handler)))
        return handler

    return register


class PagingQuery(ApiModel, frozen=True):
    before: Annotated[float, Meta(ge=0, le=2**35, description="The time of the last item of the page before.")] = 2**35
    limit: Annotated[int, Meta(ge=1, le=PAGE_SIZE)] = PAGE_SIZE


class SessionQuery(PagingQuery, frozen=True):
    namespace: KubernetesName = ""


class ApprovalQuery(SessionQuery, frozen=True):
    status: Literal["pending", "approved", "denied", "expired", "all"] = "pending"
    session: KubernetesName = ""


class StoreQuery(ApiModel, frozen=True):
    namespace: KubernetesName = ""


class OverviewQuery(ApiModel, frozen=True):
    period: Period = "24h"


class HistoryQuery(PagingQuery, frozen=True):
    approval: KubernetesName = ""


class ExportQuery(ApiModel, frozen=True):
    namespace: KubernetesName = ""
    session: KubernetesName = ""
    cursor: str = ""


class EntryQuery(ExportQuery, frozen=True):
    policy: KubernetesName = ""
    since: Timestamp = 0


class PolicyVersionQuery(SessionQuery, frozen=True):
    prefix: Annotated[str, Meta(pattern=r"^[0-9a-f]*$(?!\n)", max_length=64)] = ""


class TimelineQuery(ApiModel, frozen=True):
    block: Annotated[int, Meta(ge=0, le=2**43)] = 0
    journal: JournalName | None = None
    cursor: Annotated[str, Meta(max_length=1024)] = ""


@_register_operation("POST", "/v1/tickets", "get_ticket")
async def issue_ticket(context: ReviewContext, body: LoginProof) -> TicketResponse:
    """Exchange proof of a Kubernetes identity for a ticket that is valid for five minutes."""
    user = await context.auth.authenticate_user(body.secret)
    return TicketResponse(ticket=context.root_key.issue_token(user), user=user.name)


@_register_operation("GET", "/v1/approvals", "list_approvals")
async def list_approvals(operations: UserOperations, query: ApprovalQuery) -> list[ApprovalInfo]:
    """List the approvals of the namespaces that you may see, newest first by `created`."""
    statuses = list(ApprovalStatus) if query.status == "all" else [ApprovalStatus(query.status)]
    return await operations.list_approvals(
        statuses, namespace=query.namespace, session=query.session, before=query.before, limit=query.limit
    )


@_register_operation("GET", "/v1/approvals/{id}", "get_approval")
async def get_approval(operations: UserOperations, id: str) -> ApprovalInfo:
    """Get one card, with the start of its body."""
    return await operations.get_approval(id)


@_register_operation("GET", "/v1/approvals/{id}/body", "get_body")
async def get_body(operations: UserOperations, id: str) -> bytes:
    """Get the held body, unchanged except for masked secrets."""
    return await operations.get_body(id)


@_register_operation("POST", "/v1/approvals/{id}/decisions", "decide")
async def cast_vote(operations: UserOperations, id: str, body: VoteRequest) -> ApprovalInfo:
    """Approve, deny, or deny and stop the session."""
    return await operations.cast_vote(id, body)


@_register_operation("GET", "/v1/sessions", "list_sessions")
async def list_sessions(operations: UserOperations, query: SessionQuery) -> list[SessionInfo]:
    """List sessions, newest first by `started`."""
    return await operations.list_sessions(namespace=query.namespace, before=query.before, limit=query.limit)


@_register_operation("GET", "/v1/sessions/{id}", "get_session")
async def get_session(operations: UserOperations, id: str) -> SessionInfo:
    """Get one session."""
    return await operations.get_session(id)


@_register_operation("GET", "/v1/sessions/{id}/timeline", "get_timeline")
async def get_timeline(operations: UserOperations, id: str, query: TimelineQuery) -> Timeline:
    """Get one block of a session's records, decrypted if review is one of their readers."""
    return await records.get_timeline(operations, id, query.block, query.journal, query.cursor)


@_register_operation("GET", "/v1/records", "search_records")
async def search_records(operations: UserOperations, query: SearchQuery) -> SearchResult:
    """Search the records that you may read, newest first."""
    return await records.search_records(operations, query)


@_register_operation("GET", "/v1/entries", "stream_entries")
async def stream_entries(operations: UserOperations, query: EntryQuery) -> bytes:
    """Get decrypted records by session, as JSON Lines. The first line has the next page's `cursor`, or an empty one."""
    selection = SessionSelection(query.session, query.policy, query.since)
    return await records.stream_entries(operations, query.namespace, selection, query.cursor)


@_register_operation("GET", "/v1/policies", "list_policy_versions")
async def list_policy_versions(operations: UserOperations, query: PolicyVersionQuery) -> list[PolicyVersion]:
    """List the versions of policies whose hash starts with `prefix`, newest first."""
    return await records.list_policy_versions(operations, query.namespace, query.prefix, query.before, query.limit)


@_register_operation("GET", "/v1/policies/{namespace}/{sha256}", "get_policy_document")
async def get_policy_document(operations: UserOperations, namespace: str, sha256: str) -> PolicyDocument:
    """Get one version of a policy: as it was written, its ceilings, and what was enforced."""
    return await records.get_policy_document(operations, namespace, sha256)


@_register_operation("GET", "/v1/export", "export_records")
async def export_records(operations: UserOperations, query: ExportQuery) -> ExportPage:
    """Export the sealed records of a session, of a namespace or of everything, a page at a time."""
    return await records.export_page(operations, query.namespace, query.session, query.cursor)


@_register_operation("POST", "/v1/sessions/{id}/records", "import_records")
async def import_records(operations: UserOperations, id: str, body: Records) -> ImportResult:
    """Store one signed batch of records that the session's sidecar wrote to its log. Repeating it changes nothing."""
    return await records.import_records(operations, id, body)


@_register_operation("GET", "/v1/audit-key", "get_audit_key")
async def get_audit_key(operations: UserOperations) -> bytes:
    """Get the public keys that exports verify with, as PEM."""
    return operations.context.keyring.export_public_keys()


@_register_operation("POST", "/v1/sessions/{id}/revocation", "revoke")
async def revoke_session(operations: UserOperations, id: str, body: CommentRequest) -> SessionInfo:
    """Stop a session permanently, with every pod of its Job."""
    return await operations.revoke_session(id, body.comment)


@_register_operation("GET", "/v1/locks", "list_locks")
async def list_locks(operations: UserOperations) -> list[Lock]:
    """List the locks in force."""
    return await operations.list_locks()


@_register_operation("POST", "/v1/lock", "lock")
async def create_lock(operations: UserOperations, body: LockRequest) -> list[Lock]:
    """Lock a policy, a namespace, or with an empty namespace everything. Returns the locks in force.

    It first waits up to 2 s for the sidecars to acknowledge the lock. `unreached` names those that have not.
    """
    return await operations.create_lock(body, body.comment)


@_register_operation("POST", "/v1/unlock", "unlock")
async def delete_lock(operations: UserOperations, body: UnlockRequest) -> list[Lock]:
    """Remove a lock with exactly this scope. Returns the remaining locks."""
    return await operations.delete_lock(body, body.comment, body.by)


@_register_operation("GET", "/v1/stores", "list_stores")
async def list_stores(operations: UserOperations, query: StoreQuery) -> list[StoreSummary]:
    """List the stores that a session with labels has written to."""
    return await stores.list_stores(operations, query.namespace)


@_register_operation("GET", "/v1/stores/{namespace}/{name}", "get_store")
async def get_store(operations: UserOperations, namespace: str, name: str) -> StoreDetail:
    """Get a store's unreviewed writes."""
    return await stores.get_store(operations, f"{namespace}/{name}")


@_register_operation("POST", "/v1/stores/{namespace}/{name}/reviews", "review_writes")
async def review_writes(operations: UserOperations, namespace: str, name: str, body: StoreReviewRequest) -> StoreDetail:
    """Mark writes as reviewed, so that later readers do not inherit their labels. Returns the remaining writes."""
    return await stores.review_writes(operations, f"{namespace}/{name}", body)


@_register_operation("POST", "/v1/tasks", "issue_task")
async def issue_task(operations: UserOperations, body: TaskTokenRequest) -> TaskTokenResponse:
    """Get a signed token for one task of one workload."""
    return await tasks.issue_task(operations, body)


@_register_operation("POST", "/v1/tasks/{id}/end", "end_task")
async def end_task(operations: UserOperations, id: str, body: CommentRequest) -> TaskInfo:
    """End one task on every pod, as its dispatcher."""
    return await tasks.stop_task(operations, id, "ended", body.comment)


@_register_operation("POST", "/v1/tasks/{id}/revocation", "revoke_task")
async def revoke_task(operations: UserOperations, id: str, body: CommentRequest) -> TaskInfo:
    """Stop one task permanently, on every pod."""
    return await tasks.stop_task(operations, id, "revoked", body.comment)


@_register_operation("GET", "/v1/overview", "get_overview")
async def get_overview(operations: UserOperations, query: OverviewQuery) -> Overview:
    """Count the cards and sessions that you may see."""
    return await build_overview(operations, query.period)


@_register_operation("GET", "/v1/history", "list_history")
async def list_history(operations: UserOperations, query: HistoryQuery) -> list[HistoryEntry]:
    """List users' actions and refused attempts, newest first by `time`."""
    return await operations.list_history(approval=query.approval, before=query.before, limit=query.limit)


def create_routes(context: ReviewContext) -> list[web.RouteDef]:
    return [
        web.route(operation.method, operation.path, _create_handler(context, operation)) for operation in OPERATIONS
    ]


def _create_handler(context: ReviewContext, operation: ApiOperation) -> Handler:
    types = operation.types

    async def handle(request: web.Request) -> web.Response:
        arguments: dict[str, Any] = dict(request.match_info)
        arguments |= {"operations": _authenticate(context, request)} if "operations" in types else {"context": context}
        if "query" in types:
            arguments["query"] = parse_fields(dict(request.query), types["query"])
        if types.get("body") is Records:
            request = request.clone(client_max_size=MAX_MESSAGE_BYTES)
        if "body" in types:
            arguments["body"] = parse_json(await request.read(), types["body"])
        result = await operation.handler(**arguments)
        return create_download_response(result) if isinstance(result, bytes) else create_json_response(result)

    return handle


def _authenticate(context: ReviewContext, request: web.Request) -> UserOperations:
    user = context.root_key.verify_token(request.headers.get(TICKET_HEADER, ""), User, TICKET_TTL_SECONDS)
    if not user:
        raise RequestError(
            ErrorReason.UNAUTHENTICATED, f"send a current ticket from POST /v1/tickets in the header {TICKET_HEADER}"
        )
    return UserOperations(context, Caller(user, "the API"))
