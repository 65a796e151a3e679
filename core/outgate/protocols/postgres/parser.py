"""PostgreSQL's own parser, libpg_query, with the limits that keep it from overflowing the stack.

The library is the build that `postgast` ships, called through its JSON interface. The package's Python interface uses
protobuf, which adds 26 MB to the process and rejects an expression of sixty operators.

libpg_query serializes a tree recursively and does not check its depth, so a long chain such as `1+1+1...` overflows an
ordinary stack. A tree is never deeper than its text has tokens. Short text is therefore parsed directly, and longer
text on a thread whose stack fits `MAX_TOKENS` levels, after the lexer, which does not recurse, has counted them.
"""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distribution
from typing import Any

import msgspec

from outgate.reasons import ActionRefusedError, Reason

MAX_SQL_BYTES = 2**20
"""Limit: SQL text in one PostgreSQL message. Beyond it, the statement is refused with `too-large`."""
MAX_TOKENS = 200_000
"""Limit: Approximate number of tokens in that text. Beyond it, the statement is refused with `too-large`."""

_MAX_DIRECT_BYTES = 4096
# One level of a tree needs under 512 bytes. Pages that are not used are never allocated.
_THREAD_STACK_BYTES = 1024 * MAX_TOKENS
# The size of one token in the lexer's serialized output, for text of this length.
_SERIALIZED_TOKEN_BYTES = 12

type Node = dict[str, Any]


class _Error(ctypes.Structure):
    _fields_ = (("message", ctypes.c_char_p),)


class _ParseResult(ctypes.Structure):
    _fields_ = (("tree", ctypes.c_char_p), ("stderr", ctypes.c_void_p), ("error", ctypes.POINTER(_Error)))


class _ScanResult(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("stderr", ctypes.c_void_p),
        ("error", ctypes.c_void_p),
    )


@cache
def _load_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(distribution("postgast").locate_file("postgast/libpg_query.so")))
    library.pg_query_parse.restype, library.pg_query_scan.restype = _ParseResult, _ScanResult
    return library


def parse_sql(sql: bytes) -> list[Node]:
    """Return a `RawStmt` for each statement of the UTF-8 `sql`. Raise `ActionRefusedError` or `RecursionError`."""
    if len(sql) > MAX_SQL_BYTES:
        raise ActionRefusedError(Reason.TOO_LARGE, f"The SQL text exceeds {MAX_SQL_BYTES} bytes. Use parameters.")
    if b"\0" in sql:  # The library would ignore the remainder.
        raise ActionRefusedError(Reason.MALFORMED, "The SQL text contains a NUL byte.")
    tree = _parse_to_json(sql) if len(sql) <= _MAX_DIRECT_BYTES else _parse_on_large_stack(sql)
    statements: list[Node] = msgspec.json.decode(tree).get("stmts", [])
    return statements


def _parse_to_json(sql: bytes) -> bytes:
    library = _load_library()
    result = library.pg_query_parse(sql)
    try:
        if result.error:
            message = result.error.contents.message[:200].decode(errors="replace")
            raise ActionRefusedError(Reason.MALFORMED, f"The SQL cannot be parsed: {message}.")
        tree: bytes = result.tree
        return tree
    finally:
        library.pg_query_free_parse_result(result)


def _parse_on_large_stack(sql: bytes) -> bytes:
    # The thread's exit also frees the library's memory contexts.
    with ThreadPoolExecutor(1) as executor:
        previous_size = threading.stack_size(_THREAD_STACK_BYTES)
        try:
            future = executor.submit(_count_tokens_and_parse, sql)
        finally:
            threading.stack_size(previous_size)
        return future.result()


def _count_tokens_and_parse(sql: bytes) -> bytes:
    if len(sql) > MAX_TOKENS:
        library = _load_library()
        result = library.pg_query_scan(sql)
        has_error, token_count = bool(result.error), result.size // _SERIALIZED_TOKEN_BYTES
        library.pg_query_free_scan_result(result)
        if has_error:
            raise ActionRefusedError(Reason.MALFORMED, "The SQL cannot be parsed: it has an invalid token.")
        if token_count > MAX_TOKENS:
            raise ActionRefusedError(Reason.TOO_LARGE, f"The SQL text exceeds {MAX_TOKENS} tokens. Split it.")
    return _parse_to_json(sql)


def get_names(nodes: list[Node]) -> list[str]:
    """Return the components of a dotted name. A `*` is returned as `*`."""
    return [node["String"].get("sval", "") if "String" in node else "*" for node in nodes]


def get_constant(node: Node) -> str | None:
    """Return a string, number or boolean literal as text, or None for any other expression."""
    constant = node.get("A_Const", {})
    for key, default in (("sval", ""), ("ival", 0), ("fval", ""), ("boolval", False)):
        if key in constant:
            value = constant[key].get(key, default)
            return str(value).lower() if key == "boolval" else str(value)
    return None
