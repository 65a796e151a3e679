"""Commits and trees: ancestry, and the paths that a commit changes."""

import re
import stat
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from dulwich.objects import parse_tree

from outgate.git.packs import ObjectStore, ObjectType
from outgate.git.report import InspectionError

MAX_CHANGED_PATHS = 100_000
"""Limit: Changed paths in the commits of one push, in total. Beyond it, the push is held."""
MAX_PATH_BYTES = 1024
"""Limit: A path in a pushed commit. Beyond it, the push is held."""

# Git reads only these leading headers. A lenient parser would let a later, repeated header hide the real tree.
_COMMIT_HEADERS = re.compile(rb"tree ([0-9a-fA-F]{40,64})\n((?:parent [0-9a-fA-F]{40,64}\n)*+)")
_TAG_TARGET = re.compile(rb"object ([0-9a-fA-F]{40,64})\n")


class Commit(NamedTuple):
    tree: bytes
    parents: list[bytes]


class Change(NamedTuple):
    """`old` and `new` are blob ids, or None where the path is absent or is not a file."""

    path: str
    old: bytes | None
    new: bytes | None


class History:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._change_count = 0

    def has_object(self, object_id: bytes, object_type: ObjectType) -> bool:
        entry = self._store.entries.get(object_id)
        return entry is not None and self._store.get_type(entry) is object_type

    def read_commit(self, commit_id: bytes) -> Commit:
        headers = _COMMIT_HEADERS.match(self._store.read_object(commit_id, ObjectType.COMMIT))
        if headers is None:
            raise InspectionError(f"the commit {commit_id[:12].decode()} is malformed")
        return Commit(headers[1].lower(), headers[2].lower().split()[1::2])

    def peel_tag(self, object_id: bytes) -> bytes:
        while self.has_object(object_id, ObjectType.TAG):
            self._store.check_deadline()
            if (target := _TAG_TARGET.match(self._store.read_object(object_id, ObjectType.TAG))) is None:
                raise InspectionError(f"the tag {object_id[:12].decode()} is malformed")
            object_id = target[1].lower()
        return object_id

    def walk_commits(self, tips: Iterable[bytes], excluded: Container[bytes] = ()) -> tuple[list[bytes], set[bytes]]:
        """Return the commits that `tips` reach, and the boundary: those that are `excluded` or not in the store."""
        commits: list[bytes] = []
        pending = list(tips)
        seen = set(pending)
        while pending:
            self._store.check_deadline()
            commit_id = pending.pop()
            if commit_id not in excluded and self.has_object(commit_id, ObjectType.COMMIT):
                commits.append(commit_id)
                pending += (parents := [item for item in self.read_commit(commit_id).parents if item not in seen])
                seen.update(parents)
        return commits, seen.difference(commits)

    def find_changes(self, commit_id: bytes) -> Iterator[Change]:
        """Yield the paths that differ from every parent, so that a merge changes only what it resolves itself."""
        commit = self.read_commit(commit_id)
        return self._compare_trees(b"", commit.tree, [self.read_commit(item).tree for item in commit.parents] or [None])

    def _compare_trees(self, prefix: bytes, tree_id: bytes | None, parent_ids: list[bytes | None]) -> Iterator[Change]:
        if tree_id in parent_ids:
            return
        tree, parents = self._read_tree(tree_id), [self._read_tree(parent_id) for parent_id in parent_ids]
        for name in sorted(set(tree).union(*parents)):
            new, olds = tree.get(name), [parent.get(name) for parent in parents]
            if new in olds:
                continue
            path = prefix + name
            self._change_count += 1
            if self._change_count > MAX_CHANGED_PATHS or len(path) > MAX_PATH_BYTES:
                raise InspectionError(
                    f"it changes over {MAX_CHANGED_PATHS:,} paths, or one of over {MAX_PATH_BYTES} bytes"
                )
            if any(item and not stat.S_ISDIR(item[0]) for item in (new, *olds)):
                yield Change(path.decode(errors="backslashreplace"), _get_blob_id(olds[0]), _get_blob_id(new))
            # A directory that moves keeps its id, and each of its files is a change at both paths.
            yield from self._compare_trees(path + b"/", _get_tree_id(new), [_get_tree_id(old) for old in olds])

    def _read_tree(self, tree_id: bytes | None) -> dict[bytes, tuple[int, bytes]]:
        self._store.check_deadline()
        if tree_id is None or tree_id in _EMPTY_TREES:
            return {}
        items = list(parse_tree(self._store.read_object(tree_id, ObjectType.TREE), self._store.id_length // 2))
        tree = {name: (mode, object_id) for name, mode, object_id in items}
        if len(tree) != len(items) or any(name in (b"", b".", b"..") or b"/" in name for name in tree):
            raise InspectionError(f"the tree {tree_id[:12].decode()} has a repeated or invalid name")
        return tree


# Git never needs to send the empty tree.
_EMPTY_TREES = (
    b"4b825dc642cb6eb9a060e54bf8d69288fbee4904",
    b"6ef19b41225c5369f1c104d45d8d85efa9b057b53b14b4b9b939dd74decc5321",
)


def _get_tree_id(item: tuple[int, bytes] | None) -> bytes | None:
    return item[1] if item and stat.S_ISDIR(item[0]) else None


def _get_blob_id(item: tuple[int, bytes] | None) -> bytes | None:
    return item[1] if item and (stat.S_ISREG(item[0]) or stat.S_ISLNK(item[0])) else None
