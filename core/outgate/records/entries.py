"""Decrypted records. An event stays a JSON object, so that unknown kinds and fields from a newer sidecar survive."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from outgate.events import Event
from outgate.records.encryption import Unsealer
from outgate.records.export_format import Opening, Receipt, Record
from outgate.records.frames import RECORDS_PER_BLOCK, RecordFrame

JournalName = Literal["sessions", "activity"]
Json = dict[str, Any]

# Synthetic entry kinds, which no sidecar event may use.
STARTED, SEALED, DAMAGED = "started", "sealed", "damaged"
MAX_DEPTH = 32
"""Limit: Nesting levels in a recorded event. Beyond it, the event is shown as `unreadable`."""
PAGE_BYTES = 4 * 2**20
"""Limit: Records that are unsealed together, plus one batch. A larger block is read in several pages."""
_ACTIVITY_KINDS = frozenset({"intent", "outcome", "refused", "transcribed", SEALED})

_decode = msgspec.json.Decoder(Json).decode
# Encoding and decoding is several times faster than `msgspec.convert`, which analyses the union at each call.
_decode_event = msgspec.json.Decoder(Event).decode


class RecordEntry(msgspec.Struct, omit_defaults=True, gc=False):
    """One decrypted record. `event` contains agent text whose control characters are not yet escaped.

    An intent includes its `outcome` if both are in one page. An outcome in a later page is a separate entry.
    """

    session: str
    seq: int
    time: float
    event: Json
    outcome: Json | None = None

    @property
    def kind(self) -> str:
        return str(self.event.get("event"))

    @property
    def is_sealed(self) -> bool:
        """Whether none of the available keys decrypts the record."""
        return self.kind == SEALED or SEALED in self.event

    @property
    def block(self) -> int:
        return (self.seq - (self.kind != STARTED)) // RECORDS_PER_BLOCK

    def is_in_journal(self, journal: JournalName | None) -> bool:
        return journal is None or self.kind == DAMAGED or (self.kind in _ACTIVITY_KINDS) == (journal == "activity")

    def decode_event(self) -> Event | None:
        """Return the typed event without unknown fields, or None if its kind is unknown."""
        with suppress(msgspec.ValidationError):
            event: Event = _decode_event(msgspec.json.encode(self.event))
            return event
        return None


def create_start_entry(opening: Opening, receipt: Receipt) -> RecordEntry:
    """Create the entry that identifies a session's pod, from the statements that review signed."""
    event: Json = {
        "event": STARTED,
        "pod": f"{opening.namespace}/{opening.pod}",
        "policy": opening.policy,
        "serviceAccount": opening.service_account,
        "owner": opening.owner,
        "principal": opening.principal,
        "images": list(receipt.images),
        "lost": opening.lost,
        "pruned": receipt.pruned and receipt.after,
    }
    return RecordEntry(opening.session, receipt.after, opening.time / 1e6, {k: v for k, v in event.items() if v})


def unseal_block(session: str, first_seq: int, frames: Iterable[RecordFrame], unsealer: Unsealer) -> list[RecordEntry]:
    """Decrypt consecutive records of one block. An undecryptable record yields its note, or is only counted."""
    entries: list[RecordEntry] = []
    intents: dict[int, RecordEntry] = {}
    for seq, (time, note, keys, sealed) in enumerate(frames, first_seq):
        event = _parse_event(unsealer.unseal_event(keys, sealed))
        if event is None:
            event = (
                {**note_event, SEALED: True} if (note_event := _parse_event(note)) else {"event": SEALED, "records": 1}
            )
            if not note_event and entries and entries[-1].event.keys() == event.keys() and entries[-1].kind == SEALED:
                entries[-1].event["records"] = seq - entries[-1].seq + 1
                continue
        entry, kind = RecordEntry(session, seq, time / 1e6, event), event.get("event")
        if kind == "outcome" and type(intent_seq := event.get("intent")) is int and intent_seq in intents:
            del event["event"], event["intent"]
            intents.pop(intent_seq).outcome = event | {"time": entry.time}
            continue
        if kind == "intent":
            intents[seq] = entry
        entries.append(entry)
    return entries


def unseal_export(
    verified_items: Iterable[tuple[Opening, Receipt] | Record], identities: Sequence[X25519PrivateKey]
) -> Iterator[RecordEntry]:
    """Decrypt the output of `Verifier.iterate_records`, chain by chain."""
    session, first_seq, unsealer = "", 0, Unsealer(identities)
    block: list[RecordFrame] = []
    block_bytes = 0
    for item in verified_items:
        if block and (isinstance(item, tuple) or item.seq % RECORDS_PER_BLOCK == 1 or block_bytes >= PAGE_BYTES):
            yield from unseal_block(session, first_seq, block, unsealer)
            block, block_bytes = [], 0
        if isinstance(item, tuple):
            session = item[0].session
            yield create_start_entry(*item)
        else:
            first_seq = first_seq if block else item.seq
            block_bytes += len(item.sealed)
            block.append(RecordFrame(item.time, item.note.encode(), item.keys, item.sealed))
    yield from unseal_block(session, first_seq, block, unsealer)


def _parse_event(text: bytes | None) -> Json | None:
    """Parse an untrusted event. Malformed JSON, excess nesting or a synthetic kind yields `unreadable`."""
    if not text:
        return None
    try:
        event = _decode(text)
        is_too_deep = text.count(b"{") + text.count(b"[") > MAX_DEPTH and _is_too_deep(event)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return {"event": "unreadable"}
    return {"event": "unreadable"} if is_too_deep or event.get("event") in (STARTED, SEALED, DAMAGED) else event


def _is_too_deep(event: Json) -> bool:
    level: list[Any] = [event]
    for _ in range(MAX_DEPTH):
        inner = (container.values() if isinstance(container, dict) else container for container in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    return bool(level)
