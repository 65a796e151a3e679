import re

from hypothesis import given
from hypothesis import strategies as st

from outgate.containment.decoding import find_character_runs
from outgate.containment.response_history import find_identifiers

FRAGMENTS = [b"a", b"Word", b"password", b"7", b"20270102", *(bytes([byte]) for byte in b'@.+-_/ \n"\x00\x1c\xe9')]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=40).map(b"".join)


@given(texts)
def test_character_runs_equal_reference_regex(text):
    assert find_character_runs(text, "+/_-", 11) == re.findall(rb"[A-Za-z0-9+/_-]{11,}", text)


@given(texts)
def test_identifiers_equal_reference_regex(text):
    all_runs = [run.strip(b".-+") for run in re.findall(rb"[\w.+-]++(?:@[\w-]++(?:\.[\w-]++)++)?", text)]
    assert list(find_identifiers(text)) == [run for run in all_runs if len(run) >= 8 and re.search(rb"[0-9@]", run)]
