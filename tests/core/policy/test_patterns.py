"""Globs, paths and hosts, compared with tables and reference implementations."""

import re
from fnmatch import fnmatchcase

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from outgate.policy import paths
from outgate.policy.globs import translate_glob, translate_name_pattern
from outgate.policy.hosts import parse_destination, parse_host_pattern
from outgate.policy.trie import PathTrie
from outgate.reasons import ActionRefusedError


def generate_paths(*segments, max_segments=5):
    return st.lists(st.sampled_from(segments), min_size=1, max_size=max_segments).map(
        lambda segments_drawn: "/" + "/".join(segments_drawn)
    )


def matches_reference(glob, path):
    if not glob or (not path and glob[0] != "**"):
        return not glob and not path
    if glob[0] == "**":
        return any(matches_reference(glob[1:], path[skip:]) for skip in range(len(path) + 1))
    return fnmatchcase(path[0], "?*" if glob[0] == "*" else glob[0]) and matches_reference(glob[1:], path[1:])


@settings(max_examples=400)
@given(
    generate_paths("a", "b", "ab", "*", "**", "a*", "*b", "a*b*a", "*a*"),
    generate_paths("a", "b", "ab", "aba", "abba", "", max_segments=6),
)
@example("/**/a/b/**/b", "/a/a/b/b")
def test_glob_agrees_with_reference_implementation(glob, path):
    assert bool(re.fullmatch(translate_glob(glob), path)) == matches_reference(glob.split("/")[1:], path.split("/")[1:])


@given(st.text("ab*/", max_size=6), st.text("ab/", max_size=8))
def test_name_pattern_agrees_with_fnmatch(pattern, name):
    assert bool(re.fullmatch(translate_name_pattern(pattern), name)) == fnmatchcase(name, pattern)


def test_glob_with_many_wildcards_terminates_on_long_near_match():
    assert not re.fullmatch(translate_glob("/**/a/**/a/**/a/**/a/**/b"), "/a" * 5000)
    assert not re.fullmatch(translate_glob("/*a*a*a*a*a*b"), "/" + "a" * 10000)


@settings(max_examples=400)
@given(
    st.lists(generate_paths("a", "B", "*", "**", "a*", "a%2Fb", "{task.x}", max_segments=3), min_size=1, max_size=6),
    generate_paths("a", "A", "b", "B", "a%2Fb", "a%2fB", "", "..", max_segments=4),
    st.sampled_from(["a", "a/b"]),
)
def test_trie_has_no_false_negatives(patterns, path, value):
    trie = PathTrie()
    for index, pattern in enumerate(patterns):
        trie.add_entry(paths.PathSet((pattern,)), index)
    for variant in paths.get_path_variants(path):
        candidates = {entry for entries in trie.find_entries(variant) for entry in entries}
        for index, pattern in enumerate(patterns):
            if any(
                paths.PathSet((pattern,), normalized=normalized).matches(variant, {"x": value})
                for normalized in (False, True)
            ):
                assert index in candidates, (pattern, variant)


@pytest.mark.parametrize(
    ("path", "variant"),
    [
        ("/ok/../admin", "/admin"),
        ("/ok/%2e%2E/admin", "/admin"),
        ("/ok/%252e%252e/admin", "/admin"),
        ("/ok/..%2Fadmin", "/admin"),
        ("/ok/..;x/admin", "/admin"),
        ("/ok\\..\\admin", "/admin"),
        ("//admin", "/admin"),
        ("/admin%00.png", "/admin"),
        ("/admin#x", "/admin"),
        ("/a/%2e%2e/../admin", "/a/admin"),
    ],
)
def test_path_variants_include_normalized_path(path, variant):
    assert variant in map(paths.format_variant, paths.get_path_variants(path))


def test_path_with_too_many_variants_is_refused():
    with pytest.raises(ActionRefusedError, match="over 32 ways"):
        paths.get_path_variants("/a;x/../b\\c//d%2Fe/%252e%252e/f%3By/%5Cg/./h%00i#j")


@pytest.mark.parametrize(
    ("pattern", "authority", "matches"),
    [
        ("api.test", "API.Test.", True),
        ("API.test.:443", "api.test", True),
        ("api.test", "api.test:8443", False),
        ("api.test", "xapi.test", False),
        ("*.ex.test", "a.b.ex.test", True),
        ("*.ex.test", "ex.test", False),
        ("*.ex.test", "aex.test", False),
        ("*", "192.0.2.1", True),
        ("10.0.0.0/8", "10.9.8.7", True),
        ("10.0.0.0/8:8443", "10.9.8.7:8443", True),
        ("10.0.0.0/8", "[::ffff:10.9.8.7]", True),
        ("::ffff:10.9.8.7", "10.9.8.7", True),
        ("10.9.8.7.", "10.9.8.7", True),
        ("2001:db8::/32", "[2001:DB8:0::1]", True),
        ("10.0.0.0/8", "11.0.0.1", False),
        ("http://api.test", "api.test:80", False),
    ],
)
def test_host_pattern_matches_expected_authorities(pattern, authority, matches):
    assert parse_host_pattern(pattern, "https").matches(parse_destination("https", authority)) is matches


@pytest.mark.parametrize(
    "authority",
    [
        "",
        "a b",
        "a..b",
        "u@a.test",
        "2130706433",
        "0x7f.1",
        "127.1",
        "a:0",
        "a:65536",
        "[a.test]",
        "\u212a.test",
        "a\n",
    ],
)
def test_ambiguous_authority_is_rejected(authority):
    with pytest.raises(ValueError, match=r"is not|outside"):
        parse_destination("https", authority)


@given(
    st.from_regex(r"[a-zA-Z]{1,5}(\.[a-zA-Z]{1,5}){0,3}", fullmatch=True), st.sampled_from(["", ".", ":443", ".:443"])
)
def test_case_trailing_dot_and_default_port_are_normalized(name, ending):
    assert parse_destination("https", name.swapcase() + ending) == parse_destination("https", name)
    assert parse_host_pattern(name + ending, "https").matches(parse_destination("https", name.upper()))
