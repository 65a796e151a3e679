"""The query of `audit search`, and its evaluation on entries."""

import bisect
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from outgate.escaping import escape_control_characters
from outgate.events import Intent, Outcome
from outgate.records.entries import JournalName, RecordEntry

QueryText = Annotated[str, Meta(max_length=1024)]
Timestamp = Annotated[float, Meta(ge=0, le=2**35)]
DecisionFilter = Literal["allowed", "refused", "held"]

DECISIONS: dict[str, DecisionFilter] = {"intent": "allowed", "refused": "refused", "held": "held"}
_KINDS = {decision: kind for kind, decision in DECISIONS.items()}
MAX_RESULTS = 1000
"""Limit: Results of one audit search. Beyond it, narrow the search with `--until`."""
MAX_RESULT_BYTES = 8 * 2**20
"""Limit: The size of one audit search's results. Beyond it, older ones are omitted, and `--until` shows them."""
# Words that rows display and their records need not contain, so the prefilter cannot require them.
_DISPLAYED_KINDS = (b"allowed", b"locked", b"unlocked", b"revoked")
_TIME_FIELDS = frozenset({"time", "expires", "since"})
# A random identifier contains most short numbers by chance, so only a longer word matches one.
_IDENTIFIER_FIELDS = frozenset(
    {"approval", "digest", "body_sha256", "sha256", "policy_hash", "uid", "session", "task", "images"}
)
_MIN_IDENTIFIER_LENGTH = 6
_COMMON_FIELDS = (
    *RecordEntry.__struct_fields__,
    *Intent.__struct_encode_fields__,
    *Outcome.__struct_fields__,
    "labels",
    "source",
)

_decode = msgspec.json.Decoder(RecordEntry).decode


class SearchQuery(msgspec.Struct, frozen=True, kw_only=True):
    """An entry must meet all that is given. Each word of `text` must be in one of its values, in any case."""

    text: QueryText = ""
    session: QueryText = ""
    namespace: QueryText = ""
    journal: JournalName | None = None
    decision: DecisionFilter | None = None
    rule: QueryText = ""
    credential: QueryText = ""
    class_: QueryText = msgspec.field(default="", name="class")
    since: Timestamp = 0
    until: Timestamp = 2**35
    limit: Annotated[int, Meta(ge=1, le=MAX_RESULTS)] = 100


class NewestEntries:
    """Retains the newest entries, at most `limit` and `MAX_RESULT_BYTES`. `is_truncated` means the latter applied."""

    def __init__(self, limit: int) -> None:
        self.is_truncated = False
        self._limit = limit
        self._sized: list[tuple[RecordEntry, int]] = []
        self._total_bytes = 0

    @property
    def entries(self) -> list[RecordEntry]:
        return [entry for entry, _ in self._sized]

    @property
    def min_time(self) -> float:
        """The time below which no entry can be retained."""
        return self._sized[-1][0].time if self.is_truncated or len(self._sized) == self._limit else 0

    def add_entries(self, entries: Iterable[RecordEntry]) -> None:
        for entry in entries:
            if entry.time < self.min_time:
                continue
            size = len(msgspec.json.encode(entry))
            bisect.insort(self._sized, (entry, size), key=lambda item: (-item[0].time, -item[0].seq))
            self._total_bytes += size
            while len(self._sized) > self._limit or (self._total_bytes > MAX_RESULT_BYTES and len(self._sized) > 1):
                self.is_truncated |= len(self._sized) <= self._limit
                self._total_bytes -= self._sized.pop()[1]
            self.is_truncated &= len(self._sized) < self._limit


class QueryMatcher:
    """Evaluates every field of a query except `namespace`, which is a property of the session."""

    def __init__(self, query: SearchQuery) -> None:
        self._query = query
        self._words = query.text.lower().encode(errors="replace").split()
        self._credential = query.credential.strip().lower()
        self._is_ascii = f"{query.text}{query.rule}{query.credential}".isascii()
        fields = {"rule": query.rule.strip().lower(), "class": query.class_.strip().lower()}
        fields["event"] = _KINDS[query.decision] if query.decision else ""
        self._fields = {name: value for name, value in fields.items() if value}
        needles = [msgspec.json.encode(word.decode())[1:-1] for word in self._words if word not in _DISPLAYED_KINDS]
        needles += [
            msgspec.json.encode({name: escape_control_characters(value)})[1:-1].lower()
            for name, value in self._fields.items()
        ]
        # A rule with several credentials records their names joined by commas.
        needles.append(msgspec.json.encode(escape_control_characters(self._credential))[1:-1].lower())
        self._needles = sorted(filter(None, needles), key=len, reverse=True)
        # Field names occur in every line, so those that contain a search word are removed before the prefilter.
        names = (name for name in _COMMON_FIELDS if name not in self._fields)
        self._names = [b'"%s":' % name.encode() for name in names if any(w in name.encode() for w in self._words)]

    def matches(self, entry: RecordEntry) -> bool:
        query = self._query
        if not (query.since <= entry.time < query.until and query.session in ("", entry.session)):
            return False
        if not entry.is_in_journal(query.journal):
            return False
        if any(str(entry.event.get(name, "")).lower() != value for name, value in self._fields.items()):
            return False
        credential = str(entry.event.get("credential") or "").lower()
        if self._credential and self._credential not in (credential, *credential.split(",")):
            return False
        if not self._words:
            return True
        text, identifiers = _extract_text(entry)
        kind = get_displayed_kind(entry).encode()
        return all(
            word == kind or word in text or (len(word) >= _MIN_IDENTIFIER_LENGTH and word in identifiers)
            for word in self._words
        )

    def search_lines(self, text: bytes) -> list[RecordEntry]:
        """Return the matching entries of JSON Lines `text`. Only lines that contain every needle are decoded."""
        lowered = text.lower() if self._is_ascii else text.decode().lower().encode()
        for name in self._names:
            lowered = lowered.replace(name, b"")
        if not all(needle in lowered for needle in self._needles):
            return []
        candidates = list(enumerate(lowered.splitlines()))
        for needle in self._needles:
            candidates = [candidate for candidate in candidates if needle in candidate[1]]
        if self._query.journal == "sessions":
            candidates = [candidate for candidate in candidates if b'"event":"intent"' not in candidate[1]]
        lines = text.splitlines() if candidates else []
        return [entry for index, _ in candidates if self.matches(entry := _decode(lines[index]))]


def get_displayed_kind(entry: RecordEntry) -> str:
    """Return the word that starts the entry's row."""
    if entry.kind == "restricted":
        return "revoked" if entry.event.get("revoked") else "locked" if entry.event.get("locked") else "unlocked"
    return DECISIONS.get(entry.kind, entry.kind)


def _extract_text(entry: RecordEntry) -> tuple[bytes, bytes]:
    """Return the entry's values in lower case: the ordinary ones, and the random identifiers. Times are omitted."""
    texts: list[str] = []
    identifiers: list[str] = []
    pending: list[tuple[str, object]] = [("", entry.event), ("", entry.outcome)]
    while pending:
        name, value = pending.pop()
        if name == "charges" or value is None or (name in _TIME_FIELDS and isinstance(value, int | float)):
            continue
        if isinstance(value, dict):
            texts += value if name == "labels" else ()
            pending += value.items()
        elif isinstance(value, list):
            pending += ((name, item) for item in value)
        else:
            (identifiers if name in _IDENTIFIER_FIELDS else texts).append(str(value))
    return "\n".join(texts).lower().encode(), "\n".join(identifiers).lower().encode()
