"""The pages of sessions."""

from urllib.parse import urlencode

from aiohttp import web

from outgate.events import ApprovalStatus
from outgate_review.auth import Permission
from outgate_review.db import session_search
from outgate_review.page.login import create_redirect
from outgate_review.page.rendering import PageRequest
from outgate_review.schemas import CommentRequest


async def show_sessions(page: PageRequest) -> web.Response:
    text = page.request.query.get("text", "").strip()
    namespaces = await page.operations.get_permitted_namespaces(Permission.GET_SESSIONS)
    async with page.operations.context.database.read() as tx:
        sessions, before = await session_search.search_sessions(tx, namespaces, text, page.before)
    older_url = before and "?" + urlencode({"text": text, "before": before})
    return await page.render("sessions", sessions=sessions, text=text, older_url=older_url)


async def show_session(page: PageRequest) -> web.Response:
    operations = page.operations
    session = await operations.get_session(page.id)
    namespace = session.workload.namespace
    return await page.render(
        "session",
        session=session,
        approvals=await operations.list_approvals(list(ApprovalStatus), session=session.id, before=page.before),
        can_revoke=await operations.has_permission(Permission.REVOKE, namespace),
        can_lock=await operations.has_permission(Permission.LOCK, namespace),
        can_read_timeline=await operations.has_permission(Permission.READ_RECORDS, namespace),
    )


async def revoke_session(page: PageRequest) -> web.Response:
    session = await page.operations.revoke_session(page.id, page.parse_form(CommentRequest).comment)
    return create_redirect(f"/sessions/{session.id}")
