"""Streams the entries of many sessions from the search index, where they are already unsealed and encoded.

Unsealing a record takes several times as long as exporting it. The index has done that once, so `report`, `suggest`
and `replay` cost review only one decryption and one decompression for each page.
"""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import ClassVar

import msgspec

from outgate.records.entries import PAGE_BYTES
from outgate_review.audit import search_index
from outgate_review.context import ReviewContext
from outgate_review.db import blocks
from outgate_review.keyring import AuditKeyring

_MAX_SESSIONS_INDEXED_PER_REQUEST = 10_000


class StreamCursor(msgspec.Struct):
    """`after` is the session's start time, the session and the number of the last page that was sent."""

    token_purpose: ClassVar[str] = "StreamCursor"

    after: tuple[float, str, int] = (0, "", 0)
    is_indexed: bool = False


async def read_lines(
    context: ReviewContext, namespaces: Collection[str] | None, selection: blocks.SessionSelection, cursor: StreamCursor
) -> bytes | None:
    """Return the next entries as JSON Lines and advance `cursor`, or None at the end. While indexing, return none."""
    if not cursor.is_indexed:
        deadline = time.monotonic() + search_index.INDEXING_TIMEOUT_SECONDS
        limit = _MAX_SESSIONS_INDEXED_PER_REQUEST
        if await search_index.index_sessions(context, namespaces, selection.session, limit, deadline):
            return b""
        cursor.is_indexed = True
    async with context.page_semaphore:
        async with context.database.read() as tx:
            rows = await blocks.list_blocks_by_session(tx, namespaces, selection, cursor.after)
        if not rows:
            return None
        lines, unreadable_session = await asyncio.to_thread(_unpack_rows, context.keyring, rows, cursor)
    if unreadable_session:
        async with context.database.write() as tx:
            await blocks.reset_indexed_count(tx, unreadable_session)
        cursor.is_indexed = False
    return lines


def _unpack_rows(
    keyring: AuditKeyring, rows: Sequence[tuple[float, blocks.BlockRow]], cursor: StreamCursor
) -> tuple[bytes, str | None]:
    """Stop before a page that does not decrypt, and return its session too."""
    lines = bytearray()
    for started, row in rows:
        if (page := search_index.unpack_page(keyring, row)) is None:
            return bytes(lines), row.session
        lines += page
        cursor.after = started, row.session, row.number
        if len(lines) >= PAGE_BYTES:
            break
    return bytes(lines), None
