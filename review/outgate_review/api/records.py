"""The operations of one authenticated user on records: export, import, timeline and search."""

import re

import msgspec
from msgspec.structs import replace

from outgate.records.entries import JournalName
from outgate.records.frames import RECORDS_PER_BLOCK
from outgate.records.search import SearchQuery
from outgate.wire.policies import PolicyDocument
from outgate.wire.review import Records
from outgate_review.api.operations import UserOperations
from outgate_review.audit import chain_writer, exporter, policy_versions, search_index
from outgate_review.audit.entry_stream import StreamCursor, read_lines
from outgate_review.audit.reader import ReadPosition, find_next_block, get_block_ranges, read_page
from outgate_review.auth import Permission
from outgate_review.authorization import require_permission
from outgate_review.db import approvals, history, jobs, policies, session_search
from outgate_review.db.blocks import SessionSelection
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import EntryPageHeader, ExportPage, ImportResult, PolicyVersion, SearchResult, Timeline
from outgate_review.sidecars import ingest

CURSOR_TTL_SECONDS = 3600


async def export_page(operations: UserOperations, namespace: str, session: str, token: str) -> ExportPage:
    context = operations.context
    cursor = context.root_key.verify_token(token, exporter.ExportCursor, CURSOR_TTL_SECONDS) if token else None
    if token and not cursor:
        raise RequestError(ErrorReason.MALFORMED, "the cursor is invalid or over an hour old; start the export again")
    if not cursor:
        namespace = (await operations.get_session(session)).workload.namespace if session else namespace
        cursor = exporter.ExportCursor(namespace, session)
    await require_permission(context, operations.caller.user, Permission.EXPORT_RECORDS, cursor.namespace)
    page = exporter.ExportPageBuilder(context, cursor)
    async with context.page_semaphore:
        ended = await page.fill()
    text = b"".join(line + b"\n" for line in page.lines).decode(errors="replace")
    return ExportPage(lines=text, cursor=None if ended else context.root_key.issue_token(cursor))


async def import_records(operations: UserOperations, id: str, records: Records) -> ImportResult:
    """Store a batch from a sidecar's log. It is verified as on the link, so the caller cannot add or alter a record."""
    context, session = operations.context, await operations.get_session(id)
    entry = replace(
        operations.caller.create_history_entry("import records", ""), namespace=session.workload.namespace, session=id
    )
    await operations.authorize(Permission.EXPORT_RECORDS, entry)
    async with context.database.write() as tx:
        chain = await chain_writer.load_current_chain(tx, context.keyring, session)
        chain_writer.verify_batch(chain, records)
        cursor = ingest.ChainCursor(chain, await approvals.get_in_flight(tx, id))
        # The session's last labels were never reported, so later pods of its Job must not start without labels.
        if records.end.seq > cursor.stored.seq and (job := await jobs.register_job(tx, id)):
            await jobs.mark_unclosed(tx, job, id)
    stored_before = cursor.stored.seq
    await ingest.RecordIngester(context).store_batch(cursor, records, own_transaction=True)
    if imported := cursor.stored.seq - stored_before:
        async with context.database.write() as tx:
            await history.insert_entry(
                tx, replace(entry, comment=f"Records {stored_before + 1} to {cursor.stored.seq}.")
            )
    return ImportResult(imported=imported, stored=cursor.stored.seq)


async def get_timeline(
    operations: UserOperations, id: str, block: int, journal_name: JournalName | None, token: str
) -> Timeline:
    session = await operations.get_session(id)
    await require_permission(
        operations.context, operations.caller.user, Permission.READ_RECORDS, session.workload.namespace
    )
    block_ranges = await get_block_ranges(operations.context, id)
    last = max(block_range[-1] for block_range in block_ranges)
    root_key = operations.context.root_key
    position = root_key.verify_token(token, ReadPosition, CURSOR_TTL_SECONDS) if token else None
    if token and (not position or position.session != id):
        raise RequestError(ErrorReason.MALFORMED, "the cursor is invalid or over an hour old; open the timeline again")
    position = position or ReadPosition(id, (find_next_block(block_ranges, min(block, last)) or 0) * RECORDS_PER_BLOCK)
    block = position.seq // RECORDS_PER_BLOCK
    page = await read_page(operations.context, session.workload.namespace, position)
    return Timeline(
        entries=[entry for entry in page.entries if entry.is_in_journal(journal_name)],
        block=block,
        earlier=max(
            (min(block - 1, block_range[-1]) for block_range in block_ranges if block_range.start < block), default=None
        ),
        later=find_next_block(block_ranges, block + 1),
        last=last,
        cursor=None if page.ends_block else root_key.issue_token(page.end),
    )


async def search_records(operations: UserOperations, query: SearchQuery) -> SearchResult:
    """`query.session` may also be a pod's name, which several sessions can have had."""
    query = replace(query, session=query.session.strip().lower(), namespace=query.namespace.strip().lower())
    namespaces = await operations.get_permitted_namespaces(Permission.READ_RECORDS, query.namespace)
    if query.session:
        async with operations.context.database.read() as tx:
            ids = list(await session_search.find_by_pod_names(tx, namespaces, [query.session]))
        if len(ids) > 1:
            query = replace(query, session="", text=f"{query.session} {query.text}")
        else:
            query = replace(query, session=(await operations.get_session(ids[0] if ids else query.session)).id)
    if namespaces == []:
        await require_permission(operations.context, operations.caller.user, Permission.READ_RECORDS, "")
    return await search_index.search_blocks(operations.context, namespaces, query)


async def stream_entries(operations: UserOperations, namespace: str, selection: SessionSelection, token: str) -> bytes:
    namespaces = await _get_readable_namespaces(operations, namespace)
    if selection.session:
        await operations.get_session(selection.session)
    root_key = operations.context.root_key
    cursor = root_key.verify_token(token, StreamCursor, CURSOR_TTL_SECONDS) if token else StreamCursor()
    if not cursor:
        raise RequestError(ErrorReason.MALFORMED, "the cursor is invalid or over an hour old; start again")
    lines = await read_lines(operations.context, namespaces, selection, cursor)
    header = EntryPageHeader(cursor="" if lines is None else root_key.issue_token(cursor))
    return msgspec.json.encode(header) + b"\n" + (lines or b"")


async def list_policy_versions(
    operations: UserOperations, namespace: str, hash_prefix: str, before: float, limit: int
) -> list[PolicyVersion]:
    namespaces = await _get_readable_namespaces(operations, namespace)
    async with operations.context.database.read() as tx:
        return await policies.list_versions(tx, namespaces, hash_prefix, before, limit)


async def get_policy_document(operations: UserOperations, namespace: str, sha256: str) -> PolicyDocument:
    await _get_readable_namespaces(operations, namespace)
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise RequestError(ErrorReason.MALFORMED, "a policy's hash is 64 hexadecimal digits")
    return await policy_versions.load_document(operations.context.database, namespace, sha256)


async def _get_readable_namespaces(operations: UserOperations, namespace: str) -> list[str] | None:
    if (namespaces := await operations.get_permitted_namespaces(Permission.READ_RECORDS, namespace)) == []:
        await require_permission(operations.context, operations.caller.user, Permission.READ_RECORDS, "")
    return namespaces
