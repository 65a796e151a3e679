import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.action import Action, Destination
from outgate.decide import decide
from outgate.loader.documents import load_spec
from outgate.policy.findings import PolicyError
from tests.support.session import SimulatedSession


def create_rule(name, class_="read", **fields):
    return {"name": name, "hosts": [f"{name}.test"], "methods": ["GET", "POST"], "class": class_, **fields}


RULES = [
    create_rule("web"),
    create_rule("docs", trusted=True),
    create_rule("crm", labels=["sensitive"], trusted=True),
    create_rule("model", accepts=["sensitive"], trusted=True),
    create_rule("save", "write"),
    create_rule("post", "disclose"),
    create_rule("wipe", "destructive"),
    create_rule("log", "disclose", accepts=["untrusted"]),
]


def get_effects(session):
    return {item["name"]: session.decide_request("POST", f"{item['name']}.test").effect.value for item in RULES}


def get_held_rules(session):
    return {name for name, effect in get_effects(session).items() if effect == "approve"}


def test_trusted_response_holds_no_action():
    session = SimulatedSession({"http": RULES})
    session.run_request("GET", "docs.test")
    assert get_held_rules(session) == set()


def test_untrusted_label_holds_disclose_and_destructive_actions():
    session = SimulatedSession({"http": RULES})
    session.run_request("GET", "web.test")
    assert get_held_rules(session) == {"post", "wipe"}
    assert session.decide_request("POST", "post.test").flows == ("untrusted-then-act",)


def test_sensitive_label_holds_rules_that_neither_add_nor_accept_it():
    session = SimulatedSession({"http": RULES})
    session.run_request("GET", "crm.test")
    assert set(get_effects(session)) - get_held_rules(session) == {"crm", "model"}


def test_built_in_flow_can_deny_or_be_disabled():
    flows = [{"name": "untrusted-then-act", "effect": "deny"}, {"name": "sensitive-then-sink", "effect": "allow"}]
    session = SimulatedSession({"http": RULES, "flows": flows})
    session.add_labels("untrusted", "sensitive")
    assert {name for name, effect in get_effects(session).items() if effect != "allow"} == {"post", "wipe"}
    assert session.run_request("POST", "post.test") == "flow-denies"


def test_flow_requires_all_labels_and_named_rule_cannot_accept_them():
    flow = {"name": "both", "after": ["untrusted", "sensitive"], "to": {"rules": ["model"]}, "effect": "deny"}
    session = SimulatedSession({"http": RULES, "flows": [flow]})
    session.add_labels("sensitive")
    assert session.run_request("POST", "model.test") == "rule-allows"
    session.add_labels("untrusted")
    assert session.run_request("POST", "model.test") == "flow-denies"


def test_duplex_action_is_evaluated_with_its_own_labels():
    for trusted, effect in ((False, "approve"), (True, "allow")):
        session = SimulatedSession(
            {"tcp": [{"name": "db", "hosts": ["db.test:1"], "class": "destructive", "trusted": trusted}]}
        )
        assert decide(session.policy, session.state, Action(Destination("tcp", "db.test", 1)), 0).effect == effect


def test_each_batched_call_gets_flows_of_its_own_rule():
    def create_tool_rule(name, **fields):
        return {"name": name, "hosts": ["mcp.test"], "mcp": {"tools": [name]}, "class": "write", **fields}

    def create_calls(*names):
        return [{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}} for name in names]

    session = SimulatedSession({"http": [create_tool_rule("keep", accepts=["sensitive"]), create_tool_rule("leak")]})
    session.add_labels("sensitive")
    assert [
        session.run_request("POST", "mcp.test/mcp", create_calls(*item)) for item in (["keep"], ["keep", "leak"])
    ] == [
        "rule-allows",
        "flow-needs-approval",
    ]


labels = st.lists(st.sampled_from(["untrusted", "sensitive"]), max_size=3).map(frozenset)
flows = st.fixed_dictionaries(
    {
        "after": st.sampled_from([["untrusted"], ["sensitive"], ["untrusted", "sensitive"]]),
        "effect": st.sampled_from(["approve", "deny"]),
        "to": st.sampled_from(
            [{"classes": ["read", "disclose"]}, {"classes": ["write"]}, {"rules": ["model", "post"]}]
        ),
    }
)


@given(st.lists(flows, max_size=3), flows, labels, labels)
def test_additional_label_or_flow_never_relaxes_decision(base_flows, extra_flow, base_labels, extra_labels):
    def get_effect_ranks(flow_specs, held_labels):
        named = [{"name": f"f{number}", **flow} for number, flow in enumerate(flow_specs)]
        session = SimulatedSession({"http": RULES, "flows": named}, labels=held_labels)
        return [["allow", "approve", "deny"].index(effect) for effect in get_effects(session).values()]

    before = get_effect_ranks(base_flows, base_labels)
    for after in (
        get_effect_ranks([*base_flows, extra_flow], base_labels),
        get_effect_ranks(base_flows, base_labels | extra_labels),
    ):
        assert all(new_rank >= old_rank for old_rank, new_rank in zip(before, after, strict=True))


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        ({"after": ["sensitve"]}, 'flows[0].after[0]: no rule gives "sensitve"'),
        ({"after": []}, "names no label"),
        ({"after": ["sensitive"], "effect": "allow"}, "can only tighten"),
        ({"after": ["sensitive"], "to": {"rules": ["nope"]}}, '"nope" is not a rule'),
        ({"after": ["sensitive"], "to": {}}, "names no class or rule"),
    ],
)
def test_inapplicable_flow_is_policy_error(flow, message):
    with pytest.raises(PolicyError) as raised:
        load_spec({"http": RULES, "flows": [{"name": "mine", **flow}]})
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("tools", "suffix"),
    [
        (["search"], " (tool search)"),
        (["a", "b", "a", "c", "d"], " (tool a, b, c, and others)"),
        (["x), which is trusted. ("], ""),
    ],
)
def test_label_source_names_the_mcp_tool(tools, suffix):
    session = SimulatedSession(
        {"http": [{"name": "desk", "hosts": ["desk.test"], "mcp": {"tools": ["*"]}, "class": "read"}]}
    )
    calls = [
        {"jsonrpc": "2.0", "id": index, "method": "tools/call", "params": {"name": name}}
        for index, name in enumerate(tools)
    ]
    assert session.run_request("POST", "desk.test/mcp", calls if calls[1:] else calls[0]) == "rule-allows"
    assert session.state.origins["untrusted"].source == f"the response to POST https://desk.test/mcp{suffix}"
