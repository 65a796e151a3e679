"""Queries that find sessions by the words that the page displays for them."""

import re
from collections.abc import Collection

import sqlalchemy as sa

from outgate_review.db import sessions as session_rows
from outgate_review.db.database import Transaction
from outgate_review.db.tables import contains_field, sessions
from outgate_review.schemas import PAGE_SIZE, SessionInfo

MAX_SEARCH_WORDS = 16
"""Limit: Words of a search that are compared with sessions. Further ones are ignored in that comparison."""
MAX_SCANNED_SESSIONS = 2000
"""Limit: Candidate sessions that one search reads. Beyond it, the page links to the older ones."""
_STATES = ("open", "locked", "revoked", "ended")
_STORED_TEXT = sa.func.lower(
    sessions.c.id.concat(sa.cast(sessions.c.workload, sa.Text))
    .concat(sa.cast(sessions.c.task, sa.Text))
    .concat(sa.cast(sessions.c.labels, sa.Text))
)


async def search_sessions(
    tx: Transaction, namespaces: Collection[str] | None, text: str, before: float
) -> tuple[list[SessionInfo], float | None]:
    """Return the newest sessions that contain every word of `text`, and the `before` of the next page, if any."""
    words = text.lower().split()[:MAX_SEARCH_WORDS]
    # The stored JSON also has field names and digests, so SQL only selects candidates.
    fragments = [fragment for word in words if word not in _STATES for fragment in re.findall(r"[a-z0-9-]+", word)]
    conditions = [_STORED_TEXT.contains(fragment) for fragment in fragments[:MAX_SEARCH_WORDS]]
    limit = MAX_SCANNED_SESSIONS if words else PAGE_SIZE
    candidates = await session_rows.list_sessions(tx, namespaces, before, limit, *conditions)
    matches = [session for session in candidates if _contains_words(session, words)][:PAGE_SIZE]
    if len(matches) == PAGE_SIZE:
        return matches, matches[-1].started
    return matches, candidates[-1].started if len(candidates) == limit else None


def _contains_words(session: SessionInfo, words: list[str]) -> bool:
    workload, task = session.workload, session.task
    names = workload.pod_name, f"{workload.namespace}/{workload.policy}", workload.service_account, workload.owner
    text = "\n".join([*names, task.summary, task.principal, *session.labels]).lower()
    # A UID contains most short numbers by chance, so only a long prefix of it matches.
    return all(
        word in text or word == session.state or (len(word) >= 8 and session.id.startswith(word)) for word in words
    )


async def find_by_pod_names(
    tx: Transaction, namespaces: Collection[str] | None, names: Collection[str]
) -> dict[str, set[str]]:
    """Map the id of each session that `names` identify, as POD, NAMESPACE/POD or its id, to those of its names."""
    names = [name for name in list(names)[:MAX_SEARCH_WORDS] if re.fullmatch(r"[a-z0-9./-]+", name)]
    if not names:
        return {}
    pod_conditions = [contains_field(sessions.c.workload, pod=name.rpartition("/")[2]) for name in names]
    is_named = sa.or_(sessions.c.id.in_(names), *pod_conditions)
    query = sa.select(sessions.c.id, sessions.c.workload).where(
        session_rows.filter_namespaces(sessions.c.namespace, namespaces), is_named
    )
    rows = await tx.fetch_rows(query.order_by(sessions.c.started.desc()).limit(MAX_SCANNED_SESSIONS))
    return {id: found for id, workload in rows if (found := {id, workload.pod, workload.pod_name}.intersection(names))}
