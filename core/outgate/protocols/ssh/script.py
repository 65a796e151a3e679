"""Extracts the plain commands of a script, so that wrapping a command in one does not bypass a rule."""

import re

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from outgate.protocols.ssh import tokenizer
from outgate.reasons import ActionRefusedError, Reason

# The parser's time is quadratic in a script's length, and its memory is quadratic in the number of pipes.
MAX_SCRIPT_BYTES = 2048
"""Limit: An SSH script that is checked for syntax and against deny rules. Beyond it, only `anyCommand` permits the
script, and a deny rule with `commands` denies it.
"""
MAX_PIPES = 256
"""Limit: Pipe characters in an SSH script that is checked against deny rules. Beyond it, only `anyCommand` permits the
script, and a deny rule with `commands` denies it.
"""

# The parser's scanner reads out of bounds on some code points. A shell treats all of them as letters.
_AS_ASCII = bytes(range(128)) + b"x" * 128
_BASH = Language(tree_sitter_bash.language())
_COMPOUND_NODE_TYPES = frozenset({"program", "list", "pipeline", "redirected_statement"})
_REDIRECTION = re.compile(rb"[0-9]?(?:>>?|<|>&) ?[A-Za-z0-9_./-]+")
_SEPARATORS = re.compile(rb"[ \t\n;&|]*")


def parse_script(script: str) -> list[tuple[str, ...]] | None:
    """Return each argv of a list or pipeline of plain commands, or None for any other script or one over the limits.

    Raise `ActionRefusedError` on a syntax error.
    """
    text = script.encode()
    if len(text) > MAX_SCRIPT_BYTES or text.count(b"|") > MAX_PIPES:
        return None
    root = Parser(_BASH).parse(text.translate(_AS_ASCII)).root_node
    if root.has_error:
        raise ActionRefusedError(
            Reason.MALFORMED, "The command does not parse as shell. Check its quotes and brackets."
        )
    commands = []
    position = 0
    pending: list[Node] = [root]
    while pending:
        node = pending.pop()
        if node.type in _COMPOUND_NODE_TYPES:
            pending += reversed(node.named_children)
            continue
        # The parser only supplies candidate boundaries. Every byte is then validated independently of it.
        gap, node_text = text[position : node.start_byte], text[node.start_byte : node.end_byte]
        if not _SEPARATORS.fullmatch(gap):
            return None
        if not _REDIRECTION.fullmatch(node_text):
            argv = tokenizer.split_command(node_text.decode(errors="replace"))
            if argv is None or (position and not gap.strip(b" \t")):
                return None
            commands.append(argv)
        position = node.end_byte
    return commands if _SEPARATORS.fullmatch(text, position) else None
