"""Stores each version of a policy once, and checks it against its hash when it is read."""

from compression import zstd
from contextlib import suppress

import msgspec

from outgate.wire.policies import MAX_DOCUMENT_BYTES, PolicyDocument, compute_hash
from outgate_review.db import policies
from outgate_review.db.database import Database, WriteCategory
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.schemas import Workload


async def store_document(database: Database, workload: Workload, document: bytes) -> None:
    sha256 = compute_hash(document)
    async with database.read() as tx:
        if await policies.has_version(tx, workload.namespace, sha256):
            return
    async with database.write(WriteCategory.RECORDS) as tx:
        await policies.insert_version(tx, workload.namespace, workload.policy, sha256, zstd.compress(document))


async def load_document(database: Database, namespace: str, sha256: str) -> PolicyDocument:
    async with database.read() as tx:
        packed = await policies.get_packed_document(tx, namespace, sha256)
    if packed is None:
        raise RequestError(ErrorReason.NOT_FOUND, f"review has no policy with the hash {sha256} in {namespace}")
    with suppress(zstd.ZstdError, msgspec.DecodeError, UnicodeError, RecursionError):
        document = zstd.ZstdDecompressor().decompress(packed, MAX_DOCUMENT_BYTES)
        if compute_hash(document) == sha256:
            return msgspec.json.decode(document, type=PolicyDocument)
    raise RequestError(ErrorReason.NOT_FOUND, f"the stored policy {sha256} is damaged: it does not match its hash")
