"""Reads a push: which commits are new, what they change, and whether they discard or replace history.

A pack says little by itself. It omits what the server has, even if that is a stranger's commit on no branch, and it
repeats what the server has if the clone is out of date. So a commit is *new* if the pushed ref reaches it and no branch
on the server does, and what is needed to tell is fetched.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from dulwich.errors import ApplyDeltaError, ObjectFormatException

from outgate.git.history import Change, History
from outgate.git.packs import Entry, ObjectStore, ObjectType, ReadAt
from outgate.git.push import RefUpdate
from outgate.git.remote import Remote
from outgate.git.report import InspectionError, PushReport, RefReport
from outgate.token_formats import MAX_TOKEN_BYTES, find_tokens

MAX_REPORTED_SECRETS = 8
# What dulwich, zlib and the index raise for a corrupt pack.
_CORRUPTION_ERRORS = (
    *(AssertionError, ApplyDeltaError, ObjectFormatException, zlib.error),
    *(LookupError, RecursionError, TypeError, ValueError),
)


class PushInspection:
    """Call `read_pack` and then `create_report`. `commits` and `changes` are what they found, for the card."""

    def __init__(
        self,
        updates: list[RefUpdate],
        store: ObjectStore,
        remote: Remote,
        find_prefixes: Callable[[bytes], Iterable[bytes]],
    ) -> None:
        """`find_prefixes` returns the `TOKEN_PREFIXES` that may occur in its argument."""
        self._find_prefixes = find_prefixes
        self.store, self.remote, self.history = store, remote, History(store)
        self.commits: dict[bytes, list[Change]] = {}
        self._updates = updates
        self._error = ""
        self._read_push: ReadAt | None = None
        self._suspects: dict[int, Entry] = {}
        self._scanned: tuple[int, bytes] = (-1, b"")

    def read_pack(self, read_at: ReadAt, offset: int) -> int | None:
        """Index and scan the pushed pack. Return the offset of its end, or None if it cannot be read."""
        self._read_push = read_at
        try:
            return self.store.index_pack(read_at, offset, self._scan_chunk)
        except (InspectionError, *_CORRUPTION_ERRORS) as error:
            self._error = _describe_error(error)
            return None

    def _scan_chunk(self, entry: Entry, chunk: bytes) -> None:
        start, overlap = self._scanned
        text = overlap + chunk if start == entry.start else chunk
        self._scanned = entry.start, text[-MAX_TOKEN_BYTES:]
        if entry.start not in self._suspects and any(find_tokens(text, self._find_prefixes(text))):
            self._suspects[entry.start] = entry

    def create_report(self, is_own_tip: Callable[[RefUpdate], bool]) -> PushReport:
        """`is_own_tip` says whether this task pushed all that the ref had before the update."""
        refs: dict[str, RefReport] = {}
        secrets: list[str] = []
        try:
            if not self._error:
                self._inspect_updates(refs, is_own_tip)
                secrets = list(dict.fromkeys(self._find_secrets()))[:MAX_REPORTED_SECRETS]
        except (InspectionError, *_CORRUPTION_ERRORS) as error:
            self._error = _describe_error(error)
        return PushReport(refs, tuple(secrets), self._error)

    def _inspect_updates(self, refs: dict[str, RefReport], is_own_tip: Callable[[RefUpdate], bool]) -> None:
        self.store.resolve_deltas()
        tips = self._get_tips()
        published = self._find_published_commits(tips)
        commits, boundary = self.history.walk_commits(self._get_tips(), published)
        self._fetch_missing(boundary.union(commits))
        self._fetch_missing({entry.base for entry in self.store.deltas if isinstance(entry.base, bytes)})
        for update, tip in zip(self._updates, self._get_tips(), strict=True):
            commits, boundary = self.history.walk_commits([tip], published)
            if not boundary <= published:
                raise InspectionError(f"{update.ref} leads to an object that is missing or is not a commit")
            for commit_id in commits:
                if commit_id not in self.commits:
                    self.commits[commit_id] = list(self.history.find_changes(commit_id))
            refs[update.ref] = RefReport(
                frozenset(change.path for commit_id in commits for change in self.commits[commit_id]),
                not update.creates and not is_own_tip(update) and not self._is_ancestor(update.old.encode(), tip),
                any(not self.history.read_commit(commit_id).parents for commit_id in commits),
            )
        if any(item not in self.commits and item not in published for item in self._list_pushed_commits()):
            raise InspectionError("it has commits that none of its refs leads to")

    def _get_tips(self) -> list[bytes]:
        return [self.history.peel_tag(update.new.encode()) for update in self._updates]

    def _list_pushed_commits(self) -> list[bytes]:
        return [
            object_id
            for object_id, entry in self.store.entries.items()
            if entry.read_at is self._read_push and self.store.get_type(entry) is ObjectType.COMMIT
        ]

    def _find_published_commits(self, tips: list[bytes]) -> set[bytes]:
        """Return commits that a branch on the server reaches: at least all that the new commits have as parents."""
        branches = self.remote.branches
        published = set(branches.values())
        commits, boundary = self.history.walk_commits(tips, published)
        if unknown := boundary - published:
            self.remote.fetch_history(unknown, sorted(published, key=lambda item: item != branches.get("HEAD")))
            commits, boundary = self.history.walk_commits(self._get_tips(), published)
        # The server has just omitted these, since a branch reaches them.
        published |= boundary
        if len(commits) > 1 and "HEAD" in branches and branches["HEAD"] not in boundary:
            with suppress(InspectionError):
                self.remote.fetch_history([branches["HEAD"]], [*boundary, *commits])
        reached_commits, reached_boundary = self.history.walk_commits(set(branches.values()))
        return published.union(reached_commits, reached_boundary)

    def _fetch_missing(self, object_ids: set[bytes]) -> None:
        """Fetch the objects that are absent, and the commits whose trees are."""
        history = self.history
        self.remote.fetch_objects(
            [
                item
                for item in object_ids
                if item not in self.store.entries
                or (
                    history.has_object(item, ObjectType.COMMIT)
                    and self.store.entries[item].read_at is not self._read_push
                )
            ]
        )

    def _is_ancestor(self, old: bytes, tip: bytes) -> bool:
        boundary = self.history.walk_commits([tip], [old])[1]
        if old not in boundary:
            self.remote.fetch_history(boundary, [old])
            boundary = self.history.walk_commits([tip], [old])[1]
        return old in boundary

    def _find_secrets(self) -> Iterator[str]:
        """Describe each token that a changed file did not have before, or that is in any other pushed object."""
        changes = [change for commit_changes in self.commits.values() for change in commit_changes if change.new]
        unexplained = dict(self._suspects)
        for change in changes:
            entry = self.store.entries.get(change.new or b"")
            if entry is None or (
                entry.read_at is self._read_push and entry.base is None and entry.start not in self._suspects
            ):
                continue
            if tokens := self._read_tokens(change.new):
                if entry.read_at is self._read_push:
                    unexplained.pop(entry.start, None)
                self._fetch_missing({change.old} if change.old else set())
                old_tokens = self._read_tokens(change.old)
                yield from (
                    f"{name} in {change.path[-200:]!a}" for token, name in tokens.items() if token not in old_tokens
                )
        # An outdated clone repeats files that the server has, with whatever they contain.
        repeats_history = any(item not in self.commits for item in self._list_pushed_commits())
        new_starts = {self.store.entries[item].start for item in self.commits}
        new_starts |= {entry.start for change in changes if (entry := self.store.entries.get(change.new or b""))}
        if any(not repeats_history or start in new_starts for start in unexplained):
            yield "a private key or a token in a commit message, a name or a large file"

    def _read_tokens(self, blob_id: bytes | None) -> dict[bytes, str]:
        entry = self.store.entries.get(blob_id or b"")
        content = self.store.read_entry(entry) if entry else None
        data = content[1] if content else b""
        return {data[span.start : span.end]: span.name for span in find_tokens(data)}


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, InspectionError) else "its pack is malformed"
