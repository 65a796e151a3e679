import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.records.entries import RecordEntry
from outgate.records.search import QueryMatcher, SearchQuery

words = st.sampled_from(
    ["status", "Rule", "e", "target", "é", '"', "\\", '"rule":"a"', '"status":', "a", "200", "intent"]
)
texts = st.lists(words, max_size=3).map(" ".join)
names = st.sampled_from(["", "a", "b"])
events = st.fixed_dictionaries(
    {"event": st.sampled_from(["intent", "refused", "held"]), "target": texts, "rule": names},
    optional={"labels": st.just({"a": {"source": "x"}})},
)
entries = st.builds(
    RecordEntry, st.just("s"), st.just(1), st.just(1.0), events, st.sampled_from([None, {"status": 200}])
)
queries = st.builds(
    SearchQuery,
    text=texts,
    rule=names,
    decision=st.sampled_from([None, "allowed", "held"]),
    journal=st.sampled_from([None, "sessions", "activity"]),
)


@settings(max_examples=300)
@given(st.lists(entries, min_size=5, max_size=10), queries)
def test_prefiltered_search_equals_matching_each_entry(block, query):
    matcher = QueryMatcher(query)
    assert matcher.search_lines(msgspec.json.Encoder().encode_lines(block)) == list(filter(matcher.matches, block))


def test_label_is_found_by_name():
    entry = RecordEntry("s", 1, 1.0, {"event": "labelled", "labels": {"sensitive": {"source": "GET /customers"}}})
    assert QueryMatcher(SearchQuery(text="sensitive")).search_lines(msgspec.json.encode(entry)) == [entry]
