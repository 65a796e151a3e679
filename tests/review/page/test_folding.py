"""Folding hides no part of a body."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from outgate_review.page.folding import MAX_FOLDED_JSON_DEPTH, fold_json, fold_text

texts = st.text('ab{}[]",: \\', max_size=8) | st.just("long " * 50)
values = st.recursive(
    st.integers() | texts | st.just(list(range(40))),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=40, derandomize=True)
@given(st.dictionaries(st.text("ab{}[]", max_size=8), values, max_size=6))
def test_folded_json_shows_each_top_level_name_and_unfolds_to_the_same_value(document):
    lines = fold_json(json.dumps(document).encode())
    assert json.loads("".join(line.folded or line.text for line in lines)) == document
    assert all(any(line.text.startswith(f'  "{name}": ') for line in lines) for name in document)


def test_duplicate_keys_numbers_and_control_characters_appear_as_sent():
    lines = fold_json('{"a":1.10,"a":1e2,"b":"\u202e"}'.encode())
    assert [line.text.strip() for line in lines[1:-1]] == ['"a": 1.10,', '"a": 1e2,', '"b": "<U+202E>"']


def test_invalid_or_deeply_nested_json_is_left_as_text():
    depth = MAX_FOLDED_JSON_DEPTH + 1
    for body in (b'{"a": "cut', b'"\xff"', b"[" * depth + b"]" * depth, b"[" * 10**5 + b"]" * 10**5):
        assert fold_json(body) is None


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.sampled_from(["\n", "a", "b" * 1000]), max_size=150).map("".join))
def test_folded_text_keeps_every_character_but_line_breaks(text):
    assert "".join(line.folded or line.text for line in fold_text(text)).replace("\n", "") == text.replace("\n", "")
