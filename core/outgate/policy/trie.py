"""A trie of path patterns, whose lookup time does not depend on the number of non-matching patterns."""

from outgate.policy.globs import DECODED_SLASH
from outgate.policy.paths import PathSet, get_trie_keys


class _Node:
    """`wildcard_child` matches any one segment, and `recursive_child` any number of segments."""

    __slots__ = ("children", "entries", "is_recursive", "recursive_child", "wildcard_child")

    def __init__(self, is_recursive: bool = False) -> None:
        self.entries: list[int] = []
        self.children: dict[str, _Node] = {}
        self.wildcard_child: _Node | None = None
        self.recursive_child: _Node | None = None
        self.is_recursive = is_recursive

    def get_or_add_child(self, segment: str) -> _Node:
        if segment == "**":
            self.recursive_child = self if self.is_recursive else self.recursive_child or _Node(is_recursive=True)
            return self.recursive_child
        if segment == "*":
            self.wildcard_child = self.wildcard_child or _Node()
            return self.wildcard_child
        return self.children.setdefault(segment, _Node())


class PathTrie:
    """Ignores case and trailing slashes, so a lookup may have false positives, but no false negatives."""

    def __init__(self) -> None:
        self._root = _Node()

    def add_entry(self, paths: PathSet | None, entry: int) -> None:
        """Add `entry` under each pattern of `paths`. None matches every path."""
        for pattern in paths.patterns if paths else ("/**",):
            for key in get_trie_keys(pattern):
                node = self._root
                for segment in key:
                    node = node.get_or_add_child(segment)
                node.entries.append(entry)

    def find_entries(self, path: str) -> list[list[int]]:
        """Return the entry lists of the matching nodes, each in insertion order. An entry may be in several."""
        nodes = [self._root]
        recursive_nodes: list[_Node] = []
        for segment in path.lower().replace(DECODED_SLASH, "/").rstrip("/").split("/")[1:]:
            for node in nodes:
                if node.recursive_child is not None and node.recursive_child not in recursive_nodes:
                    recursive_nodes.append(node.recursive_child)
            next_nodes = []
            for node in nodes + recursive_nodes if recursive_nodes else nodes:
                if segment in node.children:
                    next_nodes.append(node.children[segment])
                if node.wildcard_child is not None:
                    next_nodes.append(node.wildcard_child)
            nodes = next_nodes
        final_nodes = (
            nodes + recursive_nodes + [node.recursive_child for node in nodes if node.recursive_child is not None]
        )
        return [node.entries for node in final_nodes if node.entries]
