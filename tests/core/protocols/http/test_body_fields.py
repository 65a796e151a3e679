import json
from urllib.parse import parse_qsl, urlencode

from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.protocols.http.body_fields import set_form_field, set_json_field

NAMES = st.sampled_from(["token", "Token", "TOKEN", "d", "text", "tokens"])
VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda child: st.dictionaries(NAMES, child), max_leaves=6)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(NAMES, VALUES), st.text())
def test_json_gets_one_secret_member_and_keeps_the_others(document, secret):
    edited = json.loads(set_json_field(json.dumps(document).encode(), ["token"], secret, create=True))
    other_members = [(name, value) for name, value in document.items() if name.lower() != "token"]
    assert list(edited.items()) == [("token", secret), *other_members]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(NAMES, st.text())), st.text())
def test_form_gets_one_secret_parameter_and_keeps_the_others(pairs, secret):
    edited = set_form_field(urlencode(pairs).encode(), ["token"], secret).decode()
    other_pairs = [(name, value) for name, value in pairs if name.lower() != "token"]
    assert parse_qsl(edited, keep_blank_values=True) == [("token", secret), *other_pairs]


def test_repeated_parent_member_cannot_hide_the_agents_token():
    assert set_json_field(b'{"d":{"token":"mine"},"d":{}}', ["d", "token"], "secret") == b'{"d":{}}'


def test_nested_form_field_replaces_only_its_own_name():
    assert set_form_field(b"a[b]=1&a%5Bc%5D=2", ["a", "c"], "secret") == b"a%5Bc%5D=secret&a[b]=1"
