"""The pages of cards: the queue, one card with its answer form, its body, and the history."""

import asyncio
from collections.abc import Sequence

from aiohttp import web

from outgate.events import ApprovalStatus
from outgate_review.api.operations import UserOperations
from outgate_review.approvals import voting
from outgate_review.approvals.bodies import load_body
from outgate_review.approvals.formatting import format_count
from outgate_review.auth import Permission
from outgate_review.authorization import require_permission
from outgate_review.db import approvals, sessions
from outgate_review.errors import RequestError
from outgate_review.page.differences import find_differences
from outgate_review.page.folding import fold_json
from outgate_review.page.login import create_redirect
from outgate_review.page.rendering import PageRequest
from outgate_review.schemas import PAGE_SIZE, ApprovalInfo, VoteRequest, VoteType, create_excerpt
from outgate_review.web import create_download_response

MAX_DISPLAYED_BODY_BYTES = 2**20
"""Limit: The part of a held body that the page displays. The rest is available as a download."""
_RESOLVED = [status for status in ApprovalStatus if status is not ApprovalStatus.PENDING]


async def show_queue(page: PageRequest) -> web.Response:
    """The oldest card is first, so that a new one moves no other."""
    pending = await page.operations.list_approvals([ApprovalStatus.PENDING], before=page.before)
    return await page.render(
        "queue",
        approvals=pending,
        differences=await find_differences(page.operations.context, pending),
        approvable=await _select_answerable(page.operations, pending, VoteType.APPROVE),
    )


async def show_card(page: PageRequest, error: RequestError | None = None) -> web.Response:
    operations = page.operations
    approval = await operations.get_approval(page.id)
    others = [item for item in await operations.list_approvals([ApprovalStatus.PENDING]) if item.id != approval.id]
    siblings = [
        item
        for item in others[::-1]
        if (item.session, item.isolated_task) == (approval.session, approval.isolated_task)
    ]
    by_priority = sorted(others, key=lambda item: (item.session != approval.session, item.expires))
    # A refresh replaces only the live regions, and the body is not in one.
    body = None if page.is_refresh else await load_body(operations.context, approval)
    return await page.render(
        "card",
        error.reason.status if error else 200,
        approval=approval,
        json_lines=await asyncio.to_thread(fold_json, body) if body and len(body) == approval.body_size else None,
        has_failed=_has_failed(approval),
        refusals={
            vote_type.value: await _explain_refusal(operations, approval, vote_type)
            for vote_type in (VoteType.APPROVE, VoteType.DENY, VoteType.WITHDRAW)
        },
        siblings=await _select_answerable(operations, siblings, VoteType.DENY),
        differences=await find_differences(operations.context, [approval, *siblings]),
        next_card=next(iter(await _select_answerable(operations, by_priority, VoteType.APPROVE)), None),
        entries=await operations.list_history(approval=approval.id),
        error=error,
        comment=page.fields.get("comment", ""),
    )


def _has_failed(approval: ApprovalInfo) -> bool:
    """Return whether an approved action was not sent, or did not succeed. An exit code is below 100."""
    if not (execution := approval.fate):
        return approval.unsent_cause is not None
    is_error_status = execution.status is not None and (execution.status >= 400 or 0 < execution.status < 100)
    return bool(execution.fault) or is_error_status or execution.state in ("unknown", "unused")


async def _select_answerable(
    operations: UserOperations, candidates: Sequence[ApprovalInfo], vote_type: VoteType
) -> list[ApprovalInfo]:
    return [approval for approval in candidates if not await _explain_refusal(operations, approval, vote_type)]


async def _explain_refusal(operations: UserOperations, approval: ApprovalInfo, vote_type: VoteType) -> str:
    """Return the reason that the user cannot cast this vote, or "" if they can."""
    context, user = operations.context, operations.caller.user
    try:
        voting.check_vote(context.config, user, approval, VoteRequest(decision=vote_type))
        await require_permission(context, user, Permission.ANSWER, approval.workload.namespace)
    except RequestError as error:
        return error.detail
    return ""


async def cast_vote(page: PageRequest) -> web.Response:
    """One form has every answer, so that they share the comment. Only the button `grant` submits the field `uses`."""
    try:
        if "grant" in page.fields:
            request = page.parse_form(VoteRequest, decision=VoteType.APPROVE)
        else:
            request = page.parse_form(VoteRequest, uses=None)
        approval = await page.operations.cast_vote(page.id, request)
    except RequestError as error:
        return await show_card(page, error)
    return create_redirect(f"/approvals/{approval.id}")


async def deny_cards(page: PageRequest) -> web.Response:
    """Deny the cards that the form lists, and so none that arrived after the user looked."""
    request = page.parse_form(VoteRequest, decision=VoteType.DENY, uses=None, digest=None)
    errors = []
    for id in page.fields.get("cards", "").split()[: PAGE_SIZE + 1]:
        try:
            if (await page.operations.get_approval(id)).status in (ApprovalStatus.PENDING, ApprovalStatus.APPROVED):
                await page.operations.cast_vote(id, request)
        except RequestError as error:
            errors.append(error)
    if errors:
        detail = f"{format_count(len(errors), 'card')} of those could not be denied: {errors[0].detail}"
        return await show_card(page, RequestError(errors[0].reason, detail))
    return create_redirect(f"/approvals/{(await page.operations.get_approval(page.id)).id}")


async def show_body(page: PageRequest) -> web.Response:
    body = await page.operations.get_body(page.id)
    if "file" in page.request.query:
        return create_download_response(body)
    return await page.render(
        "body",
        approval=await page.operations.get_approval(page.id),
        body=create_excerpt(body, MAX_DISPLAYED_BODY_BYTES),
    )


async def show_history(page: PageRequest) -> web.Response:
    resolved = await page.operations.list_approvals(_RESOLVED, before=page.before, time_field="settled")
    differences = await find_differences(page.operations.context, resolved)
    return await page.render(
        "history", approvals=resolved, differences=differences, can_read_records=await page.can_read_records()
    )


async def show_activity(page: PageRequest) -> web.Response:
    """Each entry is in a namespace whose cards the user may see, and so are its card and its session's pod."""
    entries = await page.operations.list_history(before=page.before)
    async with page.operations.context.database.read() as tx:
        cards = await approvals.get_approvals(tx, {entry.approval for entry in entries if entry.approval})
        known_sessions = await sessions.get_sessions(tx, {entry.session for entry in entries if entry.session})
    return await page.render(
        "activity",
        entries=entries,
        cards=cards,
        sessions=known_sessions,
        can_read_records=await page.can_read_records(),
    )
