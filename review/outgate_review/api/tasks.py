"""Issues signed task tokens to dispatchers, and ends or revokes tasks."""

from msgspec.structs import replace

from outgate.containment import task_tokens
from outgate.reasons import ActionRefusedError
from outgate.task import TaskStatus
from outgate_review.api.operations import UserOperations, poll_until
from outgate_review.approvals import sanitization
from outgate_review.auth import Permission
from outgate_review.authorization import create_not_found_error, record_refusals
from outgate_review.db import approvals, history, tasks
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.keys import RootKey
from outgate_review.schemas import TaskInfo, TaskTokenRequest, TaskTokenResponse


def get_public_key(root_key: RootKey) -> str:
    return task_tokens.derive_public_key(root_key.derive_task_seed())


async def issue_task(operations: UserOperations, request: TaskTokenRequest) -> TaskTokenResponse:
    context, workload, task = operations.context, request.workload, request.task
    comment = ": ".join(filter(None, (task.principal, task.summary)))
    entry = operations.caller.create_history_entry(
        sanitization.sanitize_text(f"issue a task to {workload}"),
        sanitization.sanitize_text(comment, sanitization.MAX_SOURCE_LENGTH),
    )
    entry = replace(entry, namespace=workload.partition("/")[0])
    await operations.authorize(Permission.ISSUE_TASKS, entry)
    async with record_refusals(context, entry):
        if operations.caller.user.name == f"system:serviceaccount:{workload.replace('/', ':')}":
            raise RequestError(
                ErrorReason.FORBIDDEN, "an agent cannot issue its own tasks; give the dispatcher its own account"
            )
    try:
        token = task_tokens.issue_token(context.root_key.derive_task_seed(), workload, task, entry.time)
        issued = task_tokens.verify_token(token, get_public_key(context.root_key), workload, entry.time)
    except ValueError as error:
        raise RequestError(ErrorReason.MALFORMED, sanitization.sanitize_text(str(error))) from None
    except ActionRefusedError:
        raise RequestError(ErrorReason.MALFORMED, "expiresAfter: must be a positive duration, such as 15m") from None
    async with context.database.write() as tx:
        await tasks.insert_task(tx, issued.id, workload, issued.expires)
        await history.insert_entry(
            tx, replace(entry, did=sanitization.sanitize_text(f"issue task {issued.id} to {workload}"))
        )
    return TaskTokenResponse(token=token, id=issued.id, workload=workload, expires=issued.expires)


async def stop_task(operations: UserOperations, id: str, status: TaskStatus, comment: str) -> TaskInfo:
    """Return once every sidecar that has the task has acknowledged, or after a timeout."""
    database = operations.context.database
    async with database.read() as tx:
        workload = await tasks.get_workload(tx, id) if id.isascii() and id.isalnum() else None
    if workload is None:
        raise create_not_found_error("task", id)
    verb, permission = ("revoke", Permission.REVOKE) if status == "revoked" else ("end", Permission.ISSUE_TASKS)
    entry = operations.caller.create_history_entry(f"{verb} task {id}", comment)
    await operations.authorize(permission, entry := replace(entry, namespace=workload.partition("/")[0]))
    async with database.write() as tx:
        await tasks.stop_task(tx, id, status)
        await approvals.deny_task_approvals(tx, id)
        await history.insert_entry(tx, entry)

    async def read_task() -> TaskInfo:
        async with database.read() as tx:
            current_status, unreached = await tasks.get_status(tx, id)
        return TaskInfo(id=id, workload=workload, status=current_status, unreached=unreached)

    return await poll_until(read_task, lambda task: not task.unreached)
