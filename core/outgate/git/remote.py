"""Fetches from the server what a push builds on: see gitprotocol-v2(5), and gitprotocol-pack(5) for version 0."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Protocol

from outgate.git import pktline
from outgate.git.packs import ObjectStore, ReadAt
from outgate.git.report import InspectionError

MAX_LISTED_REFS = 100_000
"""Limit: Refs that a server lists while a push is read. Beyond it, the push is held."""
MAX_FETCHED_IDS = 4000
"""Limit: Object ids in one fetch that reads a push. Beyond it, the push may be held."""

_DELIMITER = b"0001"
_REF_LINE = re.compile(rb"([0-9a-f]{40,64}) (HEAD|refs/heads/[^\0 \n]++)")


class Spool(Protocol):
    def append(self, data: bytes) -> None: ...
    def read_at(self, offset: int, size: int) -> bytes: ...


class Remote:
    """`request` sends git-upload-pack a request, or None for its advertisement, and returns the spooled response."""

    def __init__(
        self, request: Callable[[bytes | None], ReadAt], create_spool: Callable[[], Spool], store: ObjectStore
    ) -> None:
        self._request, self._create_spool, self._store = request, create_spool, store
        self._has_all_branches = False

    @cached_property
    def _advertisement(self) -> list[bytes]:
        return _collect_lines(self._request(None))

    @property
    def _is_version_2(self) -> bool:
        return b"version 2" in self._advertisement[:2]

    @cached_property
    def _features(self) -> list[bytes]:
        if self._is_version_2:
            return next((line[6:].split() for line in self._advertisement if line.startswith(b"fetch=")), [])
        return next((line.partition(b"\0")[2].split() for line in self._advertisement if b"\0" in line), [])

    @cached_property
    def branches(self) -> dict[str, bytes]:
        """The commit of each branch, and of `HEAD`."""
        lines = self._advertisement
        if self._is_version_2:
            arguments = [b"ref-prefix HEAD", b"ref-prefix refs/heads/"]
            lines = _collect_lines(self._request(self._encode_command(b"ls-refs", arguments)))
        return {match[2].decode(errors="replace"): match[1] for line in lines if (match := _REF_LINE.match(line))}

    def fetch_history(self, wants: Collection[bytes], haves: Iterable[bytes]) -> None:
        """Fetch the commits that `wants` reach and `haves` do not."""
        self._fetch_pack(wants, [], list(haves), b"tree:0")

    def fetch_objects(self, object_ids: Collection[bytes]) -> None:
        """Fetch the objects, and the trees of those that are commits. A server with no filters adds their files."""
        self._fetch_pack(object_ids, [b"deepen 1"], [], b"blob:none")

    def _fetch_pack(self, wants: Collection[bytes], depth: list[bytes], haves: list[bytes], filter_: bytes) -> None:
        if not wants or self._has_all_branches:
            return
        if not self._is_version_2 and not set(self.branches.values()).issuperset(wants):
            # Version 0 serves only the commits that it advertised, so anything else needs their complete history.
            wants, depth, haves, self._has_all_branches = set(self.branches.values()), [], [], True
            if not wants:
                return
        want_lines = [b"want " + object_id for object_id in sorted(wants)[:MAX_FETCHED_IDS]]
        have_lines = [*(b"have " + object_id for object_id in haves[:MAX_FETCHED_IDS]), b"done"]
        if self._is_version_2:
            filters = [b"filter " + filter_] if b"filter" in self._features else []
            options = [b"ofs-delta", b"no-progress", *depth, *filters]
            request = self._encode_command(b"fetch", [*options, *want_lines, *have_lines])
        else:
            want_lines[0] += b" side-band-64k ofs-delta no-progress"
            request = _encode_lines([*want_lines, *depth]) + pktline.FLUSH + _encode_lines(have_lines)
        pack = self._create_spool()
        for line in _iterate_lines(self._request(request)):
            if line.startswith(b"\1"):
                pack.append(line[1:])
        self._store.index_pack(pack.read_at, 0)
        self._store.resolve_deltas()

    def _encode_command(self, command: bytes, arguments: list[bytes]) -> bytes:
        formats = [line for line in self._advertisement if line.startswith(b"object-format=")]
        return _encode_lines([b"command=" + command, *formats]) + _DELIMITER + _encode_lines(arguments) + pktline.FLUSH


def _encode_lines(lines: Iterable[bytes]) -> bytes:
    return b"".join(pktline.encode_line(line + b"\n") for line in lines)


def _iterate_lines(read_at: ReadAt) -> Iterator[bytes]:
    offset = 0
    while prefix := read_at(offset, 4):
        size = max(int(prefix, 16), 4)
        line = read_at(offset + 4, size - 4) if size > 4 else b""
        if line.startswith((b"ERR ", b"\3")):
            raise InspectionError("the server did not send the commits that it builds on")
        offset += size
        if line:
            yield line


def _collect_lines(read_at: ReadAt) -> list[bytes]:
    lines = []
    for line in _iterate_lines(read_at):
        lines.append(line[:2048].removesuffix(b"\n"))
        if len(lines) > MAX_LISTED_REFS:
            raise InspectionError(f"the server lists over {MAX_LISTED_REFS:,} refs")
    return lines
