"""Finds the secrets of all users in a response to one of them.

Users come and go with each request, so one search for all of their secrets would be compiled constantly. They are
divided into shards, of which a new secret recompiles one. A shard looks only for anchors, and a secret is indexed in
full once one of its anchors occurs. So it is found raw, in base64 or in hex, unless letters or digits are escaped.
"""

import re
from collections import Counter
from functools import lru_cache

from stringzilla import contains

from outgate.token_formats import Span
from outgate_sidecar.masking.literal_search import LiteralSearch
from outgate_sidecar.masking.secret_index import (
    PREFIX_LENGTH,
    URL_SAFE_TABLE,
    SecretIndex,
    encode_base64_alignments,
    select_anchors,
)

_ANCHOR_LENGTH = 7
# Tokens of one issuer share most of their text, and differ in the signature at their end.
_ANCHORED_SUFFIX_LENGTH = 64
_SECRETS_PER_SHARD = 16
# A word continues over a line end, as wrapped base64 does. A complete last line is not withheld.
_REVERSED_WORD = re.compile(rb'(?:[^\s"<>]++[\r\n]*+)*+')


@lru_cache(maxsize=16)
def _build_index(value: bytes, name: str) -> SecretIndex:
    return SecretIndex({value: name})


def _list_encodings(value: bytes) -> list[bytes]:
    return [value, *encode_base64_alignments(value), value.hex().encode(), value.hex().upper().encode()]


def _list_prefixes(value: bytes) -> set[bytes]:
    starts = [encoding[:PREFIX_LENGTH] for encoding in _list_encodings(value)]
    starts += [start.translate(URL_SAFE_TABLE) for start in starts]
    return {start[:length] for start in starts for length in range(1, PREFIX_LENGTH + 1)}


class _Shard:
    """The compiled search may have the anchors of removed secrets, so only an addition recompiles it."""

    def __init__(self) -> None:
        self.anchors_by_value: dict[bytes, frozenset[bytes]] = {}
        self._search: LiteralSearch | None = None

    def add_secret(self, value: bytes) -> None:
        self._search = None
        self.anchors_by_value[value] = frozenset(
            anchor
            for encoding in _list_encodings(value)
            for anchor in select_anchors(encoding[-_ANCHORED_SUFFIX_LENGTH:], _ANCHOR_LENGTH)
        )

    def find_candidates(self, data: bytes) -> list[bytes]:
        """Return the secrets that have an anchor in `data`."""
        if self._search is None:
            self._search = LiteralSearch(anchor for anchors in self.anchors_by_value.values() for anchor in anchors)
        if not (present := self._search.find_present(data)):
            return []
        return [value for value, anchors in self.anchors_by_value.items() if not anchors.isdisjoint(present)]


class UserSecretIndex:
    """Values are reference-counted, since two users may have the same one."""

    def __init__(self) -> None:
        self.max_span_bytes = 0
        self._counts: Counter[bytes] = Counter()
        self._names_by_value: dict[bytes, str] = {}
        self._shards: list[_Shard] = []
        self._prefixes: Counter[bytes] = Counter()

    def add_secret(self, value: bytes, name: str) -> None:
        self._counts[value] += 1
        if self._counts[value] > 1:
            return
        self._names_by_value[value] = name
        shard = next((shard for shard in self._shards if len(shard.anchors_by_value) < _SECRETS_PER_SHARD), None)
        if shard is None:
            self._shards.append(shard := _Shard())
        shard.add_secret(value)
        self._prefixes.update(_list_prefixes(value))
        self.max_span_bytes = max(self.max_span_bytes, 3 * len(value))

    def remove_secret(self, value: bytes) -> None:
        self._counts[value] -= 1
        if self._counts[value]:
            return
        del self._counts[value], self._names_by_value[value]
        self._prefixes -= Counter(_list_prefixes(value))
        for shard in self._shards:
            shard.anchors_by_value.pop(value, None)
        self._shards = [shard for shard in self._shards if shard.anchors_by_value]

    def find_spans(self, data: bytes) -> list[Span]:
        spans: list[Span] = []
        for shard in self._shards:
            for value in shard.find_candidates(data):
                index = _build_index(value, self._names_by_value[value])
                spans += index.find_secrets(data, [trigger for trigger in index.triggers if contains(data, trigger)])
        return spans

    def count_pending_bytes(self, data: bytes) -> int:
        """Return the length of the end of `data` that may be the start of a secret. Only its prefix is compared."""
        match = _REVERSED_WORD.match(data[: -self.max_span_bytes - 1 : -1])
        assert match is not None
        word = data[len(data) - match.end() :]
        starts = (index for index in range(len(word)) if word[index : index + PREFIX_LENGTH] in self._prefixes)
        return len(word) - next(starts, len(word))
