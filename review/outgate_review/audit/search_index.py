"""The search index. Each page of records is unsealed once, then stored compressed and encrypted with review's key."""

import asyncio
import math
import time
from collections.abc import Collection, Sequence
from compression import zstd
from contextlib import suppress

import msgspec

from outgate.records.entries import DAMAGED
from outgate.records.frames import RECORDS_PER_BLOCK
from outgate.records.search import NewestEntries, QueryMatcher, SearchQuery
from outgate_review.audit.reader import ReadPosition, RecordPage, find_next_block, get_block_ranges, read_page
from outgate_review.context import ReviewContext
from outgate_review.db import blocks, session_search
from outgate_review.errors import RequestError
from outgate_review.keyring import AuditKeyring
from outgate_review.schemas import SearchResult

MIN_INTERVAL_SECONDS = 10.0
MAX_SESSIONS_INDEXED_PER_SEARCH = 200
"""Limit: Sessions with new records that one search indexes first. The result says if more remain for the background."""
INDEXING_TIMEOUT_SECONDS = 10
"""Limit: The time for which one search indexes new records first. The result says if more remain for the background."""
_BLOCKS_PER_QUERY = 128
_BUSY_POLL_SECONDS = 0.05

_encode = msgspec.json.Encoder().encode_lines


async def update_index(context: ReviewContext) -> float:
    """Index new records. Return a delay that limits indexing to a fifth of the replica's time."""
    started = time.monotonic()
    with suppress(RequestError):  # The database is unavailable or full, so an immediate retry would fail too.
        await index_sessions(context, None, "", 10_000, math.inf)
    return max(MIN_INTERVAL_SECONDS, 4 * (time.monotonic() - started))


async def search_blocks(context: ReviewContext, namespaces: Collection[str] | None, query: SearchQuery) -> SearchResult:
    """Return matches, newest first. A session whose index does not decrypt is indexed again."""
    deadline = time.monotonic() + INDEXING_TIMEOUT_SECONDS
    for _ in range(2):
        is_behind = True
        with suppress(RequestError):  # With full storage, the existing index can still be searched.
            limit = MAX_SESSIONS_INDEXED_PER_SEARCH
            is_behind = await index_sessions(context, namespaces, query.session, limit, deadline)
        matches, unreadable_sessions = await _scan_index(context, namespaces, query)
        if not unreadable_sessions:
            break
        for session in unreadable_sessions:
            async with context.database.write() as tx:
                await blocks.reset_indexed_count(tx, session)
    return SearchResult(
        entries=matches.entries, behind=is_behind or bool(unreadable_sessions), truncated=matches.is_truncated
    )


async def _scan_index(
    context: ReviewContext, namespaces: Collection[str] | None, query: SearchQuery
) -> tuple[NewestEntries, set[str]]:
    """Pages are ordered by their last entry's time, so the scan can stop early."""
    matchers, matches, last = await _create_matchers(context, namespaces, query), NewestEntries(query.limit), None
    unreadable_sessions: set[str] = set()
    while True:
        async with context.page_semaphore:
            async with context.database.read() as tx:
                times = max(query.since, matches.min_time), query.until
                rows = await blocks.list_blocks(tx, namespaces, query.session, times, last, _BLOCKS_PER_QUERY)
            if not rows:
                return matches, unreadable_sessions
            unreadable_sessions |= await asyncio.to_thread(_scan_rows, context.keyring, matchers, rows, matches)
            last = msgspec.structs.replace(rows.pop(), packed=b"")
            rows.clear()


async def _create_matchers(
    context: ReviewContext, namespaces: Collection[str] | None, query: SearchQuery
) -> dict[str, QueryMatcher]:
    """Return a matcher for each session that a word names, which all of its records satisfy, and "" for the others."""
    words = query.text.lower().split()
    async with context.database.read() as tx:
        names_by_session = await session_search.find_by_pod_names(tx, namespaces, words)
    return {
        session: QueryMatcher(
            msgspec.structs.replace(query, text=" ".join(word for word in words if word not in names))
        )
        for session, names in (names_by_session | {"": set[str]()}).items()
    }


def _scan_rows(
    keyring: AuditKeyring, matchers: dict[str, QueryMatcher], rows: Sequence[blocks.BlockRow], matches: NewestEntries
) -> set[str]:
    """Add to `matches`. Return the sessions of the rows that do not decrypt."""
    unreadable_sessions = set()
    for row in rows:
        if row.ended < matches.min_time:
            break
        if (lines := unpack_page(keyring, row)) is not None:
            matches.add_entries(matchers.get(row.session, matchers[""]).search_lines(lines))
        else:
            unreadable_sessions.add(row.session)
    return unreadable_sessions


async def index_sessions(
    context: ReviewContext, namespaces: Collection[str] | None, session: str, limit: int, deadline: float
) -> bool:
    """Index the new records of up to `limit` sessions, until `deadline`. Return whether more remain."""
    async with context.database.read() as tx:
        stale = await blocks.list_unindexed_sessions(tx, namespaces, session, limit + 1)
    for id, namespace, indexed, stored in stale[:limit]:
        # Two tasks on one session would unseal each page twice.
        while id in context.indexing_sessions:
            if time.monotonic() > deadline:
                return True
            await asyncio.sleep(_BUSY_POLL_SECONDS)
        context.indexing_sessions.add(id)
        try:
            # If another indexer advances the session, continue from its position.
            while not await _index_session(context, namespace, id, indexed, stored, deadline):
                if time.monotonic() > deadline:
                    return True
                async with context.database.read() as tx:
                    current = await blocks.list_unindexed_sessions(tx, None, id, 1)
                indexed = current[0][2] if current else stored
        finally:
            context.indexing_sessions.remove(id)
    return len(stale) > limit


async def _index_session(
    context: ReviewContext, namespace: str, session: str, indexed: int, stored: int, deadline: float
) -> bool:
    """Return False if `deadline` has passed, or another indexer or retention has changed the indexed count."""
    block_ranges = await get_block_ranges(context, session)
    position = await _find_resume_position(context, session, indexed)
    while indexed < stored:
        if time.monotonic() > deadline:
            return False
        number = find_next_block(block_ranges, indexed // RECORDS_PER_BLOCK)
        number = (stored - 1) // RECORDS_PER_BLOCK if number is None else number
        if position.seq // RECORDS_PER_BLOCK != number:
            position = ReadPosition(session, number * RECORDS_PER_BLOCK)
        page = await read_page(context, namespace, position)
        row = await asyncio.to_thread(_pack_page, context.keyring, namespace, position, page)
        started = min((entry.time for entry in page.entries), default=0)
        secret = context.root_key.encrypt(f"page secret {session} {position.seq}", position.secret)
        position, last = page.end, min(stored, page.end.seq)
        del page
        async with context.database.write() as tx:
            if not await blocks.advance_indexed_count(tx, session, indexed, max(indexed, last)):
                return False
            await blocks.replace_block(tx, row, last, started, secret)
        indexed = max(indexed, last)
    return True


async def _find_resume_position(context: ReviewContext, session: str, indexed: int) -> ReadPosition:
    """Return the start of the last indexed page, which new records may extend, or else of the block."""
    block_start = indexed - indexed % RECORDS_PER_BLOCK
    if indexed > block_start:
        async with context.database.read() as tx:
            seq, ciphertext = await blocks.find_page_start(tx, session, indexed) or (0, b"")
        if seq > block_start and (secret := tx.root_keys.decrypt(f"page secret {session} {seq}", ciphertext or b"")):
            return ReadPosition(session, seq, secret)
    return ReadPosition(session, block_start)


def _pack_page(keyring: AuditKeyring, namespace: str, start: ReadPosition, page: RecordPage) -> blocks.BlockRow:
    is_incomplete = any(entry.is_sealed or entry.kind == DAMAGED for entry in page.entries)
    name = _get_key_names(keyring, namespace, start.session, start.seq)[is_incomplete]
    packed = keyring.root_keys.encrypt(name, zstd.compress(_encode(page.entries), 1))
    ended = max((entry.time for entry in page.entries), default=0)
    return blocks.BlockRow(namespace, start.session, start.seq, ended, packed)


def unpack_page(keyring: AuditKeyring, row: blocks.BlockRow) -> bytes | None:
    """Return the page's entries as JSON Lines, or None if it does not decrypt."""
    names = _get_key_names(keyring, row.namespace, row.session, row.number)
    payload = next(filter(None, (keyring.root_keys.decrypt(name, row.packed) for name in names)), None)
    return payload and zstd.decompress(payload)


def _get_key_names(keyring: AuditKeyring, namespace: str, session: str, seq: int) -> tuple[str, str]:
    """Return the key names of a completely unsealed page, and of an incomplete one.

    The second depends on the set of root keys, so listing a missing key makes such a page unreadable, and so rebuilt.
    """
    name = f"page {namespace} {session} {seq}"
    return name, f"{name} read with {' '.join(sorted(keyring.trusted_keys.keys))}"
