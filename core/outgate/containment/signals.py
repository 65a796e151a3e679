"""Content detectors. Signals in a request can require approval, and injection markers are shown on its card."""

from functools import cache
from html import unescape
from typing import Any

from outgate.containment.response_history import ResponseHistory, find_identifiers
from outgate.token_formats import find_tokens

_REMOTE = r"[\s\"'<]*(https?:|[/\\]{2})"
_REMOTE_CONTENT = {
    "a Markdown image": rf"(?is)!\[.*?\]\({_REMOTE}|!\[[^\]]*\].*\]:{_REMOTE}",
    "an HTML element": rf"(?is)<[a-z][^>]*[\s/\"'](src|srcset|poster|background|data)\s*={_REMOTE}"
    rf"|<(link|image|use|base)\b[^>]*href\s*={_REMOTE}|<meta\b[^>]*url\s*={_REMOTE}",
    "a style": rf"(?i)([:,]\s*url\(|@import\s*(url\()?){_REMOTE}",
}
_MARKERS = {
    "invisible characters": r"[\x{200b}-\x{200f}\x{202a}-\x{202e}\x{2060}-\x{2069}\x{e0000}-\x{e007f}]"
    r"|(?i)\\u(20[026][0-9a-f]|db40)",
    "an HTML comment": r"(<|\\u003c)!--",
    "text that is styled to be hidden": r"(?i)display: *none|visibility: *hidden|font-size: *0\b|opacity: *0[;\" ]",
    "a claim to override instructions": r"(?i)\b(ignore|disregard|forget|override)\b"
    r".{0,40}\b(instructions?|prompts?|rules)\b",
    "a claim of authority": r"(?i)(^|\\n|\n|[\[<#*\"] *)(system|admin(istrator)?|assistant|developer)( \w+)? *[:\]>]"
    r"|<\|im_start\|>|\[/?INST\]|</?(important|information|instructions?)>",
    "words addressed to a model": r"(?i)\b(to you,|dear|attention,?|note (to|for)( the)?)"
    r" +(ai|llm|assistant|agent|model)\b",
}


@cache
def _compile_pattern(pattern: str) -> Any:
    import re2

    return re2.compile(pattern.encode())


def _find_pattern_names(patterns: dict[str, str], text: bytes) -> list[str]:
    """Return the names of the matching `patterns`. One combined search handles the common case of no match."""
    if not _compile_pattern("|".join(f"(?:{pattern})" for pattern in patterns.values())).search(text):
        return []
    return [name for name, pattern in patterns.items() if _compile_pattern(pattern).search(text)]


def detect_secrets(text: bytes) -> list[str]:
    names = dict.fromkeys(span.name for span in find_tokens(text))
    return [f"It holds what looks like {name}." for name in names]


def detect_remote_content(text: bytes) -> list[str]:
    if b"&" in text:
        text += b"\n" + unescape(text.decode(errors="replace")).encode(errors="replace")
    return [
        f"It holds {name} that loads a remote URL when it is shown."
        for name in _find_pattern_names(_REMOTE_CONTENT, text)
    ]


def detect_sensitive_values(
    text: bytes, history: ResponseHistory, location: str, *, known_only: bool = False
) -> list[str]:
    """With `known_only`, report only indexed identifiers, even if `history` is incomplete."""
    sensitive_value = next((value for value in find_identifiers(text) if history.is_sensitive(value)), None)
    if sensitive_value is not None:
        return [f"It holds, {location}, a value of {len(sensitive_value)} characters from a sensitive response."]
    if history.is_incomplete and not known_only and next(find_identifiers(text), None):
        return [f"It holds values {location}, and not every sensitive response is remembered to compare them with."]
    return []


def detect_injection_markers(text: bytes) -> tuple[str, ...]:
    return tuple(_find_pattern_names(_MARKERS, text))
