import json
from hashlib import sha256
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.policies import compile_http_policy, decide_request, get_policy_error

ALLOWING = compile_http_policy("graphql: {queries: [repository, viewer], mutations: [add*]}, class: write")
DENYING = compile_http_policy("methods: ['*'], class: write", "effect: deny, graphql: {mutations: [deleteRepo]}")
APPROVING = compile_http_policy(
    "effect: approve, class: write, graphql: {mutations: [deleteRepo]}", "methods: ['*'], class: write"
)
DROP = "mutation { deleteRepo(id: 1) { id } }"
FORM = {"content-type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize(
    ("query", "effect", "class_"),
    [
        ("{ viewer { deleteRepo } __typename }", "allow", "read"),
        ("query A { ...F } fragment F on Query { me: viewer { id } ...F }", "allow", "read"),
        ("mutation { addComment { id } }", "allow", "write"),
        ("query A { viewer } mutation B { addStar }", "allow", "write"),
        ("{ viewer: secrets }", "deny", None),
        ("{ __schema { types } }", "deny", None),
        ("subscription { viewer }", "deny", None),
        ("mutation { viewer }", "deny", None),
    ],
)
def test_each_root_field_is_evaluated_under_its_operation_type(query, effect, class_):
    decision = decide_request(ALLOWING, "POST /graphql", {"query": query, "variables": None, "operationName": None})
    assert (decision.effect, decision.class_) == (effect, class_)


def test_query_is_allowed_by_get_by_form_or_with_matching_hash():
    query = "{ viewer }"
    persisted = {"persistedQuery": {"version": 1, "sha256Hash": sha256(query.encode()).hexdigest()}}
    assert decide_request(ALLOWING, f"GET /graphql?{urlencode({'query': query})}").effect == "allow"
    assert decide_request(ALLOWING, "POST /graphql", urlencode({"query": query}).encode(), FORM).effect == "allow"
    assert decide_request(ALLOWING, "POST /graphql", {"query": query, "extensions": persisted}).effect == "allow"


def test_default_paths_exclude_other_endpoints():
    assert decide_request(ALLOWING, "POST /admin/reset", {"query": "{ viewer }"}).reason == "no-rule"


@pytest.mark.parametrize("policy", [DENYING, APPROVING], ids=["deny", "approve"])
def test_mutation_rule_does_not_affect_other_requests(policy):
    assert decide_request(policy, "POST /issues", {"title": "a"}).effect == "allow"
    assert decide_request(policy, "POST /graphql", {"query": "mutation { addStar }"}).effect == "allow"


@pytest.mark.parametrize("policy", [ALLOWING, DENYING, APPROVING], ids=["allow", "deny", "approve"])
def test_variants_of_restricted_mutation_are_not_allowed(policy):
    allowed_query = "{ viewer }"
    documents = [
        DROP,
        "mutation { addComment: deleteRepo }",
        "mutation { ... { ... on Mutation { deleteRepo } } }",
        "mutation { ...A } fragment A on Mutation { ...B } fragment B on Mutation { deleteRepo }",
        "mutation { ...A } fragment A on Mutation { deleteRepo } fragment A on Mutation { addStar }",
        "mutation { addStar deleteRepo @skip(if: true) }",
        "mutation { DELETEREPO }",
        f"query A {allowed_query} {DROP}",
        "mutation { addStar #\u2028 deleteRepo\n }",
        'mutation { addStar(a: #\r """\n 1) deleteRepo #"""\n) }',
    ]
    requests = [
        *(("POST /graphql", {"query": document}) for document in documents),
        ("POST /graphql", [{"query": allowed_query}, {"query": DROP}]),
        ("POST /graphql", {"query": allowed_query, "Query": DROP}),
        ("POST /graphql", {"QUERY": DROP}),
        ("POST /graphql", f'{{"query": "{DROP}", "query": "{allowed_query}"}}'.encode()),
        ("POST /graphql", {"query": [DROP]}),
        ("POST /graphql", {"_json": [{"query": DROP}]}),
        ("POST /graphql", {"documentId": "abc"}),
        ("POST /graphql", {"query": allowed_query, "id": "abc"}),
        (
            "POST /graphql",
            {"query": allowed_query, "extensions": {"persistedQuery": {"version": 1, "sha256Hash": "abc"}}},
        ),
        ("POST /graphql", DROP.encode(), {"content-type": "application/graphql"}),
        ("POST /graphql", urlencode({"query": DROP}).encode(), FORM),
        ("POST /graphql", urlencode([("query", DROP), ("query", allowed_query)]).encode(), FORM),
        ("GET /graphql", {"query": DROP}),
        (f"GET /graphql?{urlencode({'query': DROP})}",),
        (f"GET /graphql?{urlencode({'extensions': json.dumps({'persistedQuery': {}})})}",),
        (f"POST /graphql?{urlencode({'query': DROP})}", {"query": allowed_query}),
        ("POST /GraphQL/", {"query": DROP}),
        ("POST /v2/gql", {"query": DROP}),
        ("PUT /graphql", {"query": DROP}),
    ]
    for request in requests:
        assert decide_request(policy, *request).effect != "allow", request


@given(
    st.lists(
        st.sampled_from(["... {{ {} }}", "... on Mutation {{ {} }}", "addStar {}", "{} ,,, b: addStar", "# x\n{}"]),
        max_size=6,
    )
)
def test_denied_field_is_found_in_nested_selections(wrappers):
    for field, effect in (("a: deleteRepo", "deny"), ("deleteRepo: addStar", "allow")):
        for wrapper in wrappers:
            field = wrapper.format(field)
        assert {
            decide_request(policy, "POST /graphql", {"query": f"mutation {{ {field} }}"}).effect
            for policy in (ALLOWING, DENYING)
        } == {effect}


@pytest.mark.parametrize(
    ("query", "variables", "effect"),
    [
        ('{ repository(of: {owner: "acme"}) }', {}, "allow"),
        ("query($o: String) { repository(of: {owner: $o}) }", {"o": "acme"}, "allow"),
        ('query($o: String = "acme") { repository(of: {owner: $o}) }', {}, "allow"),
        ('query($o: String = "acme") { repository(of: {owner: $o}) }', '{"o": "other"}', "deny"),
        ('{ a: repository(of: {owner: "acme"}) b: repository(of: {owner: "other"}) }', {}, "deny"),
        ('{ repository(of: {owner: "other", owner: "acme"}) }', {}, "deny"),
        ('{ repository(of: {owner: "acme\\u0000x"}) }', {}, "deny"),
    ],
)
def test_condition_reads_arguments_with_variables_substituted(query, variables, effect):
    policy = compile_http_policy("graphql: {queries: [repository]}, when: graphql.arguments.of.owner == 'acme'")
    assert decide_request(policy, "POST /graphql", {"query": query, "variables": variables}).effect == effect


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"query": "{" + "viewer " * 101 + "}"}, "over 100"),
        ([{"query": "{ viewer }"}] * 101, "over 100"),
        ({"query": "{ viewer {" + "a " * 15_000 + "} }"}, "15,000 tokens"),
        ({"query": "{ a " * 2000 + "}" * 2000}, "nested too deeply"),
        ({"query": " " * 2**20 + "{ viewer }"}, "1 MiB"),
        ({"query": "{ viewer"}, "does not parse"),
    ],
)
def test_document_beyond_limit_is_refused(body, expected_message):
    assert expected_message in decide_request(DENYING, "POST /graphql", body).detail


def test_mutations_without_class_and_empty_matcher_are_errors():
    assert "permits mutations" in get_policy_error("graphql: {mutations: [a]}")
    assert "matches nothing" in get_policy_error("graphql: {}")
