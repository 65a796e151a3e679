"""Votes on approvals. Every channel, the page and the API call `cast_vote`.

Reference: Approvals / Answers that are refused

| Reason | The answer |
|---|---|
| `forged` | Has a bad signature or one over five minutes old, or is a form from another site |
| `replayed` | Is a signed message that arrived before |
| `late` | Came after expiry |
| `settled` | Came after the card was approved or denied |
| `repeated` | Is a second approval by one person, who may still deny |
| `not-approver` | Is from someone outside `approvers`, an unmapped Slack user, or the agent's own service account |
| `own-task` | Is the principal's, under `excludePrincipal` |
| `forbidden`, `not-found` | Is from someone with no right in that namespace, or from a channel that was not asked |

The page lists them under History. A card keeps the terms that it was held under. People are counted by name, ignoring
case and `oidc.usernamePrefix`.
"""

import time
from contextlib import suppress

from msgspec.structs import replace

from outgate.escaping import escape_control_characters
from outgate.events import ApprovalStatus
from outgate_review.approvals import grants
from outgate_review.auth import Permission
from outgate_review.authorization import (
    Caller,
    create_not_found_error,
    record_refusals,
    require_permission,
)
from outgate_review.config import ReviewConfig
from outgate_review.context import ReviewContext
from outgate_review.db import approvals, history, notifications, sessions, tasks
from outgate_review.db.database import Transaction
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import ApprovalInfo, HistoryEntry, User, Vote, VoteRequest, VoteType


async def cast_vote(context: ReviewContext, caller: Caller, id: str, request: VoteRequest) -> ApprovalInfo:
    async with context.database.read() as tx:
        approval = await approvals.get_approval(tx, id) if id.isascii() and id.isalnum() else None
    entry = caller.create_history_entry(request.decision, request.comment)
    if approval:
        entry = replace(entry, namespace=approval.workload.namespace, approval=id, session=approval.session)
    async with record_refusals(context, entry, caller.nonce):
        if not approval or not await _can_see_approval(context, caller, approval):
            raise create_not_found_error("approval", id)
        if caller.is_unknown_user:
            raise RequestError(ErrorReason.NOT_APPROVER, f"{entry.by} is not among `people` in review's configuration")
        if not caller.channel:
            await require_permission(context, caller.user, Permission.ANSWER, approval.workload.namespace)
        async with context.database.write() as tx:
            if caller.nonce and not await history.consume_nonce(tx, caller.nonce):
                raise RequestError(ErrorReason.REPLAYED, "this message was received before")
            approval = await approvals.get_approval(tx, id, lock=True) or approval
            if caller.ignores_repeats and _is_repeat(approval, request, entry.by):
                return approval
            check_vote(context.config, caller.user, approval, request)
            if await sessions.find_revoked(tx, [approval.session]):
                raise RequestError(ErrorReason.SETTLED, "the session was revoked")
            if request.decision is VoteType.WITHDRAW:
                await grants.withdraw_grant(tx, approval, entry.by)
                await history.insert_entry(tx, entry)
            else:
                await _save_vote(tx, approval, request, entry)
            approval = await approvals.get_approval(tx, id) or approval
    is_stop = request.decision is not VoteType.WITHDRAW and approval.votes[-1].decision is VoteType.STOP
    if is_stop and not approval.isolated_task:
        await deny_pending_in_job(context, approval.session)
    return approval


def _is_repeat(approval: ApprovalInfo, request: VoteRequest, user_name: str) -> bool:
    if request.decision is VoteType.WITHDRAW:
        return approval.grant is not None and approval.grant.withdrawn_by == user_name
    expected = user_name, _get_effective_type(approval, request.decision), grants.get_requested_uses(approval, request)
    return any((vote.by, vote.decision, vote.uses) == expected for vote in approval.votes)


def _get_effective_type(approval: ApprovalInfo, vote_type: VoteType) -> VoteType:
    return VoteType.STOP if vote_type is VoteType.DENY and approval.terms.on_deny == "endSession" else vote_type


def check_vote(config: ReviewConfig, user: User, approval: ApprovalInfo, request: VoteRequest) -> None:
    """Raise `RequestError` unless the approval's terms and status allow `user` to cast this vote now."""
    terms, workload, identity = approval.terms, approval.workload, config.resolve_identity(user.name)
    if user.name == f"system:serviceaccount:{workload.namespace}:{workload.service_account}":
        raise RequestError(ErrorReason.NOT_APPROVER, "an agent cannot answer its own card")
    if terms.approvers:
        configured_groups = (
            configured_user.groups
            for configured_user in config.people
            if config.resolve_identity(configured_user.name) == identity
        )
        groups = set(user.groups).union(*configured_groups)
        if identity not in map(config.resolve_identity, terms.approvers.users) and groups.isdisjoint(
            terms.approvers.groups
        ):
            raise RequestError(
                ErrorReason.NOT_APPROVER, f"{escape_control_characters(user.name)} is not among the policy's approvers"
            )
    grants.get_requested_uses(approval, request)
    if request.decision is VoteType.WITHDRAW:
        return
    if approval.status in (ApprovalStatus.APPROVED, ApprovalStatus.DENIED):
        by = f" by {', '.join(approval.approvers)}" if approval.approvers else ""
        raise RequestError(ErrorReason.SETTLED, f"it was already {approval.status}{by}")
    if approval.status is ApprovalStatus.EXPIRED or approval.expires <= time.time():
        raise RequestError(ErrorReason.LATE, "it has expired, which counts as a denial")
    if request.digest not in (None, approval.digest):
        raise RequestError(ErrorReason.MALFORMED, "the digest is not this card's")
    if request.decision is VoteType.APPROVE:
        displayed_identity = config.resolve_identity(escape_control_characters(user.name))
        if terms.exclude_principal and displayed_identity == config.resolve_identity(approval.task.principal):
            raise RequestError(ErrorReason.OWN_TASK, "the policy does not let the task's own principal approve")
        if displayed_identity in (config.resolve_identity(vote.by) for vote in approval.votes):
            raise RequestError(
                ErrorReason.REPEATED,
                f"{escape_control_characters(user.name)} has already approved; it needs another person",
            )


async def deny_pending_in_job(context: ReviewContext, session: str) -> None:
    """Deny the pending approvals of a revoked job.

    This runs after the revocation commits, so that it cannot delay it. An approval that it misses can only expire.
    """
    with suppress(RequestError):
        async with context.database.read() as tx:
            members = await approvals.list_job_sessions_with_pending(tx, session)
        for member in members:
            async with context.database.write() as tx:
                await approvals.resolve_session_approvals(tx, member, ApprovalStatus.DENIED, "The session was revoked.")


async def _can_see_approval(context: ReviewContext, caller: Caller, approval: ApprovalInfo) -> bool:
    namespace = approval.workload.namespace
    if not caller.channel:
        return await context.auth.has_permission(caller.user, Permission.GET_APPROVALS, namespace)
    async with context.database.read() as tx:
        was_notified = await notifications.was_notified(tx, approval.id, caller.channel)
    return was_notified and context.config.find_channel(caller.channel, namespace) is not None


async def _save_vote(tx: Transaction, approval: ApprovalInfo, request: VoteRequest, entry: HistoryEntry) -> None:
    vote_type, uses = _get_effective_type(approval, request.decision), grants.get_requested_uses(approval, request)
    status = ApprovalStatus.DENIED
    if vote_type is VoteType.APPROVE:
        status = ApprovalStatus.APPROVED if len(approval.votes) + 1 >= approval.terms.quorum else ApprovalStatus.PENDING
    vote = Vote(by=entry.by, via=entry.via, time=entry.time, decision=vote_type, comment=entry.comment, uses=uses)
    await approvals.add_vote(tx, approval, vote, status)
    if status is ApprovalStatus.APPROVED:
        await grants.create_grant(tx, approval, (*approval.votes, vote))
    await history.insert_entry(tx, replace(entry, did=vote_type))
    if vote_type is VoteType.STOP and approval.isolated_task:
        await tasks.stop_task(tx, approval.isolated_task, "revoked")
        await approvals.deny_task_approvals(tx, approval.isolated_task)
    elif vote_type is VoteType.STOP:
        await sessions.insert_revocation(tx, approval.session, entry.to_attribution())
