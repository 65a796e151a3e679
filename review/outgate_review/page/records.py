"""The pages that display records: a session's timeline, and search."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from aiohttp import web
from msgspec.structs import replace

from outgate.records.entries import RecordEntry
from outgate.records.search import MAX_RESULTS, SearchQuery, get_displayed_kind
from outgate_review.api import records
from outgate_review.api.routes import TimelineQuery
from outgate_review.db import history, sessions
from outgate_review.db.database import Transaction
from outgate_review.page.fields import create_value_error, parse_values
from outgate_review.page.rendering import PageRequest
from outgate_review.schemas import Attribution, LockScope, SessionInfo


async def show_timeline(page: PageRequest) -> web.Response:
    """A filter applies to the entire session, and so replaces the division into blocks."""
    session = await page.operations.get_session(page.id)
    query = replace(page.parse_query(SearchQuery), session=session.id, limit=MAX_RESULTS)
    timeline, is_incomplete = None, False
    if query.text.strip() or query.decision:
        result = await records.search_records(page.operations, query)
        entries = result.entries[::-1]
        is_incomplete = result.behind or result.truncated or len(entries) == MAX_RESULTS
    else:
        position = page.parse_query(TimelineQuery)
        timeline = await records.get_timeline(page.operations, page.id, position.block, query.journal, position.cursor)
        entries = timeline.entries
    return await _render_entries(
        page, "timeline", entries, session=session, timeline=timeline, query=query, is_incomplete=is_incomplete
    )


async def show_search(page: PageRequest) -> web.Response:
    """`from` and `to` are the form's times, in UTC. The link to older records has the more precise `until`."""
    parameters = page.query
    times = {
        name: _parse_time(field, parameters[field])
        for field, name in (("from", "since"), ("to", "until"))
        if field in parameters
    }
    query = parse_values({**times, **parameters}, SearchQuery)
    result = await records.search_records(page.operations, query)
    has_older = result.truncated or len(result.entries) == query.limit
    older_url = has_older and "?" + urlencode(parameters | {"until": result.entries[-1].time})
    return await _render_entries(
        page, "records", result.entries, query=query, parameters=parameters, result=result, older_url=older_url
    )


def _parse_time(name: str, text: str) -> float:
    try:
        parsed = datetime.fromisoformat(text)
        return min(max(0, parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()), 2**35)
    except ValueError:
        raise create_value_error(name, text, "a time such as 2030-01-31T09:00") from None


async def _render_entries(
    page: PageRequest, template: str, entries: Sequence[RecordEntry], **values: Any
) -> web.Response:
    async with page.operations.context.database.read() as tx:
        known_sessions = await sessions.get_sessions(tx, {entry.session for entry in entries})
        attributions = {
            (entry.session, entry.seq): await _find_attribution(tx, known_sessions[entry.session], entry)
            for entry in entries
            if entry.kind == "restricted" and entry.session in known_sessions
        }
    return await page.render(template, entries=entries, sessions=known_sessions, attributions=attributions, **values)


async def _find_attribution(tx: Transaction, session: SessionInfo, entry: RecordEntry) -> Attribution | None:
    """Return who locked, unlocked or revoked `session`. A sidecar is not told, so its record does not say."""
    if (kind := get_displayed_kind(entry)) == "revoked":
        return session.revoked
    namespace, policy = session.workload.namespace, session.workload.policy
    scopes = LockScope(namespace=""), LockScope(namespace=namespace), LockScope(namespace=namespace, policy=policy)
    actions = [f"{kind.removesuffix('ed')} {scope}" for scope in scopes]
    cause = await history.find_nearest_entry(tx, actions, entry.time)
    return cause.to_attribution() if cause else None
