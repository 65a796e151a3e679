"""The operations of one authenticated user on stores: list their writes, and mark writes as reviewed."""

from msgspec.structs import replace

from outgate_review.api.operations import UserOperations
from outgate_review.auth import Permission
from outgate_review.authorization import create_not_found_error
from outgate_review.db import history, sessions, store_writes
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import StoreDetail, StoreReviewRequest, StoreSummary, UnreviewedWrite, create_excerpt


async def list_stores(operations: UserOperations, namespace: str = "") -> list[StoreSummary]:
    namespaces = await operations.get_permitted_namespaces(Permission.GET_STORES, namespace)
    async with operations.context.database.read() as tx:
        return await store_writes.list_summaries(tx, namespaces)


async def get_store(operations: UserOperations, id: str) -> StoreDetail:
    await _require_store(operations, id)
    async with operations.context.database.read() as tx:
        rows, texts = await store_writes.list_unreviewed(tx, id), await store_writes.get_texts(tx, id)
        writers = await sessions.get_sessions(tx, {row.session for row in rows})
    unreviewed = [
        UnreviewedWrite(
            number=row.number,
            count=row.many,
            session=row.session,
            time=row.time,
            target=row.target,
            labels=row.labels,
            values=row.decrypt_values(operations.context.keyring.root_keys),
            writer=writers[row.session].workload.pod_name if row.session in writers else "",
            text=create_excerpt(text.data, len(text.data)).text if (text := texts.get(row.number)) else None,
            is_text_complete=bool(text and text.is_complete),
        )
        for row in rows
    ]
    return StoreDetail(id=id, writes=tuple(unreviewed))


async def _require_store(operations: UserOperations, id: str) -> None:
    if id.isprintable() and await operations.has_permission(Permission.GET_STORES, store_writes.get_namespace(id)):
        async with operations.context.database.read() as tx:
            if await store_writes.get_stamp(tx, id):
                return
    raise create_not_found_error("store", id)


async def review_writes(operations: UserOperations, id: str, request: StoreReviewRequest) -> StoreDetail:
    """Clear all of the given writes, or none. A write added since the user listed them has a different number."""
    await _require_store(operations, id)
    numbers = sorted(set(request.writes))
    entry = operations.caller.create_history_entry(
        f"clear {_format_write_numbers(numbers)} of store {id}", request.comment
    )
    entry = replace(entry, namespace=store_writes.get_namespace(id))
    await operations.authorize(Permission.REVIEW_STORES, entry)
    async with operations.context.database.write() as tx:
        missing = sorted(set(numbers) - await store_writes.delete_writes(tx, id, numbers))
        if not missing:
            await history.insert_entry(tx, entry)
        elif not (operations.caller.ignores_repeats and missing == numbers and await history.has_entry(tx, entry)):
            detail = (
                f"{_format_write_numbers(missing)} is not among the unreviewed writes, so none was cleared; look again"
            )
            raise RequestError(ErrorReason.SETTLED, detail.replace(" is ", " are ") if missing[1:] else detail)
    return await get_store(operations, id)


def _format_write_numbers(numbers: list[int]) -> str:
    return f"write{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
