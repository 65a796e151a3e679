"""Matches the URIs of MCP resources.

A URI is converted to a path for `policy.globs`. The first segment holds the scheme and the URI's form: with an
authority, with a root, or with neither. So the authority of `file://docs/a` is never the directory of `file:///docs/a`.
A URI is permitted if every variant that a server could read matches, and denied if any does.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from outgate.policy import paths
from outgate.policy.globs import translate_glob, validate_glob

_URI = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*:)?(?://(?P<authority>[^/]*))?(?P<path>.*)", re.DOTALL)


class _Uri(NamedTuple):
    scheme: str
    authority: str
    path: str

    def to_paths(self, *, with_form: bool) -> list[str]:
        """The canonical path is first. Some servers let `..` remove the authority, and some do not."""
        form = "authority" if self.authority else "root" if self.path.startswith("/") else "opaque"
        prefix = f"/{self.scheme}{form if with_form else ''}"
        authority = paths.to_latin1(self.authority and f"/{self.authority}")
        path = paths.to_latin1(f"/{self.path}" if form == "opaque" else self.path)
        variants = [
            variant
            for text in (authority + path, (authority + path).partition("?")[0])
            for variant in paths.get_path_variants(text)
        ]
        if authority and path:
            variants += [paths.get_path_variants(authority)[0] + variant for variant in paths.get_path_variants(path)]
        return [prefix + variant for variant in dict.fromkeys(variants)]

    def strip_userinfo(self) -> _Uri:
        return self._replace(authority=self.authority.rpartition("@")[2])


def _parse_uri(text: str) -> _Uri:
    match = _URI.fullmatch(text.strip())
    assert match is not None
    scheme, authority = (match["scheme"] or ":").lower(), match["authority"] or ""
    return _Uri(scheme, "" if (scheme, authority.lower()) == ("file:", "localhost") else authority, match["path"])


def _normalize_host(uri: _Uri) -> _Uri:
    """Removes the userinfo, the port and a final dot."""
    host = unquote(uri.strip_userinfo().authority).replace("\u3002", ".")
    return uri._replace(authority=re.sub(r":[\d*]*\Z", "", host).rstrip("."))


def _generate_lenient_variants(text: str) -> Iterator[_Uri]:
    """Yield the results of parsers that repair a malformed URI, such as the WHATWG URL parser."""
    for variant in {text, normalize("NFKC", text), text.replace("\\", "/"), re.split("[?#]", text)[0]}:
        uri = _parse_uri(variant)
        yield from (uri, _normalize_host(uri))
        if uri.scheme in ("file:", ":"):
            yield _Uri("file:", "", uri.path)
        if not uri.authority:
            yield _normalize_host(_parse_uri(f"{uri.scheme}//{uri.path.lstrip('/')}"))


def check_uri_pattern(text: str) -> str:
    if text != "*" and _parse_uri(text).scheme == ":":
        raise ValueError(f'"{text}" is not a URI; write one with its scheme, as in file:///docs/**, or * for all')
    return validate_glob(text)


class UriPatterns:
    def __init__(self, patterns: Sequence[str], *, denies: bool) -> None:
        self._denies = denies
        uris = [None if pattern == "*" else _parse_uri(pattern) for pattern in patterns]
        if denies:
            uris += [_normalize_host(_parse_uri(normalize("NFKC", pattern))) for pattern in patterns if pattern != "*"]
        self._globs = [self._to_glob(uri) for uri in uris]
        self._regex = self._compile(self._globs)
        self._host_regex = self._compile([self._to_glob(uri and uri.strip_userinfo()) for uri in uris])

    def _to_glob(self, uri: _Uri | None) -> str:
        if uri is None:
            return "/**"
        if uri[1:] == ("**", ""):
            return f"/{uri.scheme}*/**"
        return uri.to_paths(with_form=not self._denies)[0]

    def _compile(self, globs: Sequence[str]) -> re.Pattern[str]:
        alternation = "|".join(translate_glob(glob.rstrip("/") if self._denies else glob) for glob in globs) or "(?!)"
        return re.compile(f"(?i:{alternation})/?" if self._denies else alternation)

    def matches(self, text: str) -> bool:
        """Raise `ActionRefusedError` if the URI has too many variants."""
        if self._denies:
            uris = set(_generate_lenient_variants(text))
            return any(self._regex.fullmatch(path) for uri in uris for path in uri.to_paths(with_form=False))
        uri = _parse_uri(text)
        return all(map(self._regex.fullmatch, uri.to_paths(with_form=True))) and all(
            map(self._host_regex.fullmatch, uri.strip_userinfo().to_paths(with_form=True))
        )

    def matches_template(self, template: str) -> bool:
        """For a deny rule, return whether `template` itself matches. Otherwise, whether an expansion could."""
        path = _parse_uri(template).to_paths(with_form=not self._denies)[0]
        if self._denies:
            return self._regex.fullmatch(path) is not None
        # A variable in the authority position can expand to any form.
        fixed = re.sub(r"(?<=:)(?:authority|opaque)/\Z", "", path.partition("{")[0])
        return any(glob.startswith(fixed) or fixed.startswith(glob.partition("*")[0]) for glob in self._globs)
