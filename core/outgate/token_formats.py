"""The formats of well-known tokens: the one table behind masking, the `secrets` signal and the redaction of records.

Only formats that their issuers made unmistakable are listed. What a presigned URL carries is not: an AWS key id,
`X-Amz-Security-Token`, or a bare JWT. Every repeat is bounded, so a search takes linear time.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

from stringzilla import contains, find

MAX_TOKEN_BYTES = 4096
"""Limit: A well-known token or private key in a response. Beyond it, the remainder is not masked."""


class TokenFormat(NamedTuple):
    """One of `prefixes`, then `body`. With a `separator`, the prefix is a field name and only the body is secret.

    `continuation` matches whatever can follow the prefix in a token that a chunk boundary has truncated.
    """

    name: str
    prefixes: tuple[str, ...]
    body: str
    separator: str = ""
    continuation: str = r"[\w.-]"


class Span(NamedTuple):
    """The location of a secret, and the name of its credential or format."""

    start: int
    end: int
    name: str


def _build_repetition(pattern: str, min_count: int) -> str:
    return f"(?:{pattern}){{{min_count},{MAX_TOKEN_BYTES - 128}}}+"


def _build_field_format(name: str, field_names: tuple[str, ...], body: str) -> TokenFormat:
    """A value in JSON, nested JSON, XML, YAML or an assignment."""
    separator = r"""\\{0,3}["']?[ \t]{0,16}[:=>][ \t]{0,4}\\{0,3}["']?"""
    return TokenFormat(name, field_names, body, separator, r"""[\w/+\\"' \t:=>]""")


_ALNUM = "[A-Za-z0-9]"
_BASE64 = r"[A-Za-z0-9/+]|\\{1,3}/|\\{1,2}u002[BbFf]"
_PEM_CHARACTER = rf"{_BASE64}|=|\\{{1,2}}u003[Dd]|(?:\r|\n|\\{{1,2}}[rn])[ \t]{{0,32}}+"
# Words in one case, joined by separators, are an identifier or a placeholder.
_NOT_WORDS = r"(?!(?:[a-z]{1,16}(?:[_.-][a-z]{1,16}){1,16}|[A-Z]{1,16}(?:[_.-][A-Z]{1,16}){1,16})(?![\w-]))"
_DOTTED = r"[\w-]|\.(?=[\w-])"
_GITLAB_KINDS = ("pat", "oas", "dt", "rt", "rtr", "cbt", "ptt", "ft", "imt", "agent", "soat", "ffct", "wt")

TOKEN_FORMATS = (
    TokenFormat(
        "a private key",
        ("-----BEGIN",),
        f"(?:{_build_repetition(_PEM_CHARACTER, 48)})?",
        separator=r"[A-Z ]{0,16} PRIVATE KEY-----",
        continuation=r"[A-Z ]{0,16} PRIVATE KEY-----[A-Za-z0-9/+=\\\s]*+|[A-Z ]{0,32}+-{0,4}\Z",
    ),
    TokenFormat("a GitHub token", ("ghp_", "gho_", "ghu_", "ghr_"), _build_repetition(_ALNUM, 36)),
    TokenFormat("a GitHub token", ("ghs_", "github_pat_"), _NOT_WORDS + _build_repetition(_DOTTED, 36)),
    _build_field_format(
        "a GitHub token", ("temp_clone_token",), r"(?<=[\"' ])" + _build_repetition(_ALNUM, 20) + r"(?![\w(.])"
    ),
    TokenFormat(
        "a GitLab token", tuple(f"gl{kind}-" for kind in _GITLAB_KINDS), _NOT_WORDS + _build_repetition(_DOTTED, 20)
    ),
    TokenFormat("a Slack token", ("xox",), r"(?:e\.xox)?[abceprs]-[0-9]{1,16}-" + _build_repetition(r"[\w-]", 10)),
    TokenFormat("a Slack token", ("xapp-",), "[0-9]-" + _build_repetition(r"[\w-]", 20)),
    TokenFormat(
        "a model provider's key",
        ("sk-",),
        rf"(?:ant|proj|svcacct|admin|or-v1)-{_NOT_WORDS}{_build_repetition(r'[\w-]', 32)}|{_ALNUM}{{48}}(?![\w-])",
    ),
    TokenFormat("a model provider's key", ("hf_",), rf"{_ALNUM}{{34}}(?![\w-])"),
    TokenFormat(
        "a Stripe key", ("sk_live_", "rk_live_", "sk_test_", "rk_test_", "whsec_"), _build_repetition(_ALNUM, 20)
    ),
    TokenFormat("a Google API key", ("AIza",), r"[\w-]{35}(?![\w-])"),
    TokenFormat("a Google token", ("ya29.", "GOCSPX-"), _NOT_WORDS + _build_repetition(_DOTTED, 24)),
    _build_field_format(
        "an AWS secret key",
        ("ecretAccessKey", "secret_access_key", "SECRET_ACCESS_KEY"),
        rf"(?:{_BASE64}){{40}}(?![\w/+(])",
    ),
    _build_field_format(
        "an AWS session token",
        ("essionToken", "session_token", "SESSION_TOKEN"),
        _build_repetition(_BASE64, 100) + "={0,2}",
    ),
    TokenFormat("a Vault token", ("hvs.", "hvb.", "hvr."), _NOT_WORDS + _build_repetition(r"[\w-]", 24)),
    TokenFormat("a package registry's token", ("npm_",), _build_repetition(_ALNUM, 36)),
    TokenFormat("a package registry's token", ("pypi-Ag",), _build_repetition(r"[\w-]", 50)),
)

_FORMATS_BY_PREFIX = {prefix.encode(): entry for entry in TOKEN_FORMATS for prefix in entry.prefixes}
TOKEN_PREFIXES = frozenset(_FORMATS_BY_PREFIX)
_PARTIAL_PREFIXES = {prefix[:length] for prefix in _FORMATS_BY_PREFIX for length in range(1, len(prefix))}
_PARTIAL_PREFIXES_BY_END = {
    end: [prefix for prefix in _PARTIAL_PREFIXES if prefix.endswith(end)]
    for end in {prefix[-1:] for prefix in _PARTIAL_PREFIXES}
}
# A shorter prefix occurs by chance in base64, so it must start a word or follow an escape sequence.
_MIN_UNANCHORED_PREFIX_LENGTH = 6
_WORD_START = rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=\\u00[0-9A-Fa-f]{2})|(?<=[0-9]m))"


def _compile_any_prefix() -> re.Pattern[bytes]:
    """`re` tries alternatives one by one at each position, so they are grouped by their first byte."""
    groups = groupby(sorted(TOKEN_PREFIXES), key=lambda prefix: prefix[:1])
    return re.compile(
        b"|".join(
            b"%b(?:%b)" % (re.escape(initial), b"|".join(re.escape(prefix[1:]) for prefix in prefixes))
            for initial, prefixes in groups
        )
    )


ANY_TOKEN_PREFIX = _compile_any_prefix()
"""Rules out a token in short text. For long text, `find_tokens` is faster."""


@cache
def _compile_token(prefix: bytes) -> re.Pattern[bytes]:
    entry = _FORMATS_BY_PREFIX[prefix]
    anchor = _WORD_START if len(prefix) < _MIN_UNANCHORED_PREFIX_LENGTH else b""
    template = b"%b%b%b(%b)" if entry.separator else b"%b(%b%b(?:%b))"
    return re.compile(template % (anchor, re.escape(prefix), entry.separator.encode(), entry.body.encode()))


@cache
def _compile_continuation(prefix: bytes) -> re.Pattern[bytes]:
    return re.compile(b"%b(?:%b)*+" % (re.escape(prefix), _FORMATS_BY_PREFIX[prefix].continuation.encode()))


def find_tokens(data: bytes, prefixes: Iterable[bytes] = _FORMATS_BY_PREFIX) -> Iterator[Span]:
    """Yield the span of each token with one of `prefixes`, in no order. A PEM header alone has an empty span."""
    for prefix in filter(partial(contains, data), prefixes):
        index = 0
        while (index := find(data, prefix, index)) >= 0:
            if match := _compile_token(prefix).match(data, index):
                yield Span(*match.span(1), _FORMATS_BY_PREFIX[prefix].name)
            index = match.end() if match else index + 1


def count_pending_bytes(tail: bytes, prefixes: Iterable[bytes]) -> int:
    """Return how many bytes at the end of `tail` may belong to a token that continues in the next chunk.

    `tail` is the last `MAX_TOKEN_BYTES` of a chunk, and `prefixes` are the `TOKEN_PREFIXES` that occur in it.
    """
    count = max(map(len, filter(tail.endswith, _PARTIAL_PREFIXES_BY_END.get(tail[-1:], ()))), default=0)
    for prefix in prefixes:
        *_, last_match = _compile_continuation(prefix).finditer(tail)
        if last_match.end() == len(tail):
            count = max(count, len(last_match[0]))
    return min(count, len(tail))
