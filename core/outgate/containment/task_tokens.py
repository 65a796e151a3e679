"""Task tokens: `block~block~secret`, where each block is a JWS that contains one task.

Review signs the first block, and each block contains the public key that verifies the next. The secret is the private
key for the last block's `next_key`. A holder can therefore append a block, but cannot remove or reorder one, so a token
can only be narrowed. The sidecar imports this module on first use, to avoid loading joserfc at startup.

Reference: Containment / Task tokens

A token is a chain of Ed25519-signed JWS blocks, to which a holder can only add. It works only in pods of its namespace
and service account, which cannot issue one for itself. Where the pod has a task too, both apply: the summaries are
joined, the token's principal wins, and a parameter on which they differ is refused. Rotating review's root key
invalidates every token. To try one locally, give `task issue` and `run` the same `--state` directory.
"""

import hashlib
import secrets
from functools import lru_cache

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import OKPKey

from outgate.model.base import parse_duration
from outgate.reasons import ActionRefusedError, Reason
from outgate.task import Task

DEFAULT_LIFETIME = "1h"
MAX_LIFETIME_SECONDS = 7 * 86400
"""Limit: Lifetime of a task token, which is 1 hour by default. Beyond it, the token is not issued."""
MAX_BLOCKS = 8
"""Limit: Blocks in a task token, one when it is issued and one for each narrowing. Beyond it, the token is refused."""
MAX_TOKEN_CHARACTERS = 32768
"""Limit: Length of a task token. Beyond it, the token is not issued."""

_ALGORITHM = "Ed25519"
# {"alg":"Ed25519"} is the only header, so a holder chooses neither the algorithm nor an extension.
_HEADER = "eyJhbGciOiJFZDI1NTE5In0."
_DECODE_ERRORS = (JoseError, ValueError, RecursionError)


class TokenBlock(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`key`, in the first block, lets a holder parse the token to narrow it. A sidecar never trusts it."""

    task: Task
    expires: float
    next_key: str
    workload: str = ""
    key: str = ""


class VerifiedToken(msgspec.Struct, frozen=True):
    """`tasks` pairs each block's task with the id that its budget is counted under."""

    tasks: tuple[tuple[str, Task], ...]
    expires: float
    root_expires: float

    @property
    def id(self) -> str:
        return self.tasks[0][0]


def derive_public_key(seed: bytes) -> str:
    """Return the public key of a 32-byte Ed25519 `seed`, in hex."""
    return Ed25519PrivateKey.from_private_bytes(seed).public_key().public_bytes_raw().hex()


def issue_token(seed: bytes, workload: str, task: Task, now: float) -> str:
    """Raise `ValueError` if `task` exceeds `MAX_LIFETIME_SECONDS` or `MAX_TOKEN_CHARACTERS`."""
    lifetime = parse_duration(task.expires_after or DEFAULT_LIFETIME)
    if lifetime > MAX_LIFETIME_SECONDS:
        raise ValueError(f'expiresAfter: "{task.expires_after}" is over the limit of 7d for a token')
    return _append_block([], seed, task, now + lifetime, workload=workload, key=derive_public_key(seed))


def narrow_token(token: str, key: str | None, task: Task, now: float) -> str:
    """Append `task` to `token`, or raise `ValueError`. If `key` is None, a forgery is detected only on use."""
    if task.summary or task.principal or task.params:
        raise ValueError(
            "summary, principal and params are the dispatcher's; set maxClass, rules, budget or expiresAfter"
        )
    expires = now + parse_duration(task.expires_after or "7d")
    *signed_blocks, secret = _check_length(token).split("~")
    if len(signed_blocks) >= MAX_BLOCKS:
        raise ValueError(f"a token can be narrowed at most {MAX_BLOCKS - 1} times")
    try:
        _load_blocks(token, key or _decode_block(_parse_jws(token.partition("~")[0])).key)
    except _DECODE_ERRORS:
        raise ValueError("this is not a token that review signed") from None
    return _append_block(signed_blocks, bytes.fromhex(secret), task, expires)


def verify_token(token: str, key: str, workload: str, now: float) -> VerifiedToken:
    """Raise `ActionRefusedError` if `token` is invalid, expired or for another workload."""
    verified_token = _verify_chain(token, key, workload)
    if now >= verified_token.expires:
        raise ActionRefusedError(Reason.TASK_EXPIRED, "The task's token has expired.")
    return verified_token


@lru_cache(maxsize=1024)
def _verify_chain(token: str, key: str, workload: str) -> VerifiedToken:
    if token.count("~") > MAX_BLOCKS:
        raise _create_invalid_token_error(f"it has been narrowed over {MAX_BLOCKS - 1} times")
    try:
        blocks = _load_blocks(token, key)
    except _DECODE_ERRORS:
        raise _create_invalid_token_error("it is damaged, or review did not sign it") from None
    root, *appended_blocks = (block for _, block in blocks)
    if root.workload != workload:
        raise _create_invalid_token_error(f"it is for {root.workload}, and this is {workload}")
    if any(
        block.workload or block.task.summary or block.task.principal or block.task.params for block in appended_blocks
    ):
        raise _create_invalid_token_error("an appended block sets workload, summary, principal or params")
    tasks = tuple((block_id, block.task) for block_id, block in blocks)
    return VerifiedToken(tasks, min(block.expires for _, block in blocks), root.expires)


def _append_block(
    signed_blocks: list[str], seed: bytes, task: Task, expires: float, *, workload: str = "", key: str = ""
) -> str:
    secret = secrets.token_bytes(32)
    payload = msgspec.json.encode(TokenBlock(task, expires, derive_public_key(secret), workload, key))
    signer = OKPKey.import_key(Ed25519PrivateKey.from_private_bytes(seed))
    block = jws.serialize_compact({"alg": _ALGORITHM}, payload, signer, [_ALGORITHM])
    return _check_length("~".join([*signed_blocks, block, secret.hex()]))


def _load_blocks(token: str, key: str) -> list[tuple[str, TokenBlock]]:
    """Return the verified blocks, each with its id. Raise one of `_DECODE_ERRORS` if any is invalid."""
    *signed_blocks, secret = _check_length(token).split("~")
    blocks: list[tuple[str, TokenBlock]] = []
    digest = b""
    for text in signed_blocks:
        signature = _parse_jws(text)
        signer = OKPKey.import_key(Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)))
        if not jws.validate_compact(signature, signer, [_ALGORITHM]):
            raise ValueError("a block is not signed by the key named for it")
        block = _decode_block(signature)
        # The id hashes only signed payloads, so re-encoding a token does not reset its budget. It includes the earlier
        # blocks, so a block copied to another token cannot spend the original's budget.
        digest = hashlib.sha256(digest + signature.payload).digest()
        blocks.append((digest.hex()[:20], block))
        key = block.next_key
    if not blocks or derive_public_key(bytes.fromhex(secret)) != key:
        raise ValueError("the secret is not that of the last block")
    return blocks


def _parse_jws(text: str) -> jws.CompactSignature:
    if not text.startswith(_HEADER):
        raise ValueError("a block's JWS header is not the fixed Ed25519 header")
    return jws.extract_compact(text.encode())


def _decode_block(signature: jws.CompactSignature) -> TokenBlock:
    return msgspec.json.decode(signature.payload, type=TokenBlock)


def _check_length(token: str) -> str:
    if len(token) > MAX_TOKEN_CHARACTERS:
        raise ValueError(f"the token is over {MAX_TOKEN_CHARACTERS} characters; shorten the task")
    return token


def _create_invalid_token_error(reason: str) -> ActionRefusedError:
    return ActionRefusedError(Reason.TASK_INVALID, f"The task's token is refused: {reason}.")
