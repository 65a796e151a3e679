"""Versions of a policy, which records name by hash and review keeps once.

The operator sends the sidecar a `PolicySource` beside the manifest. The sidecar joins the two in a `PolicyDocument`,
records its hash, and sends the document to review. The hash covers content alone, so a reverted edit has the old one.
"""

from collections.abc import Mapping
from hashlib import sha256
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from outgate.model.spec import Spec

MAX_DOCUMENT_BYTES = 5 * 2**20
"""Limit: One version of a policy, as written and as enforced. Beyond it, review does not keep its text."""
# The prefix of the hash that each decision has. The record `loaded` has all of it.
SHORT_HASH_LENGTH = 12


class PolicySource(msgspec.Struct, frozen=True):
    """The `spec` of the policy as it was written, and that of each of its ceilings by name."""

    spec: dict[str, Any] | None = None
    ceilings: dict[str, Any] = {}


class PolicyDocument(msgspec.Struct, frozen=True):
    """`effective` is the spec that was enforced, with its presets expanded and its ceilings applied."""

    name: str
    source: PolicySource
    effective: dict[str, Any]


class PolicyUpload(msgspec.Struct, frozen=True, tag="policy"):
    """Sent only if `SessionStatus.accepts_policies`. It is durable once later records are acknowledged."""

    document: Annotated[bytes, Meta(max_length=MAX_DOCUMENT_BYTES)]


def encode_source(spec: dict[str, Any], ceilings: Mapping[str, msgspec.Struct]) -> str:
    return msgspec.json.encode(PolicySource(spec, dict(ceilings)), order="sorted").decode()


def encode_document(name: str, source: str, effective: Spec) -> bytes:
    """`source` is JSON, which is included as it is."""
    return msgspec.json.encode({"name": name, "source": msgspec.Raw(source or "{}"), "effective": effective})


def compute_hash(data: bytes) -> str:
    return sha256(data).hexdigest()


def compute_ceiling_hashes(source: str) -> dict[str, str]:
    """Return a short hash of each ceiling in the JSON text `source`, from which a report tells which one was edited."""
    ceilings = msgspec.json.decode(source or "{}", type=PolicySource).ceilings
    return {name: compute_hash(msgspec.json.encode(spec))[:SHORT_HASH_LENGTH] for name, spec in ceilings.items()}
