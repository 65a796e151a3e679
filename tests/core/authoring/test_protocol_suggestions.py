"""`suggest` and `replay` on records of PostgreSQL statements and Kubernetes requests."""

import json

from msgspec.structs import replace

from outgate.authoring import actions
from outgate.authoring.replay import replay_entries
from outgate.authoring.suggestions import RecordedUsage, suggest_rules
from outgate.loader.documents import load_spec
from outgate.protocols.postgres.authoring import build_statement
from tests.core.authoring.test_replay import replay_actions
from tests.core.authoring.test_suggestions import SuggestedPolicy
from tests.support.policies import compile_http_policy
from tests.support.records import simulate_entries

APPS = "api.test/apis/apps/v1/namespaces/shop/deployments/web"
CREDENTIAL = {"name": "db", "vault": {"mount": "kv", "path": "shop"}, "inject": {"postgres": {}}}
DATABASE = {"hosts": ["db.test"], "databases": ["shop"], "credential": "db"}


def build_patch(url, body):
    return actions.build_request(
        "PATCH", url, [("content-type", "application/merge-patch+json")], json.dumps(body).encode()
    )


def build_scale(replicas):
    return build_patch(f"{APPS}/scale", {"spec": {"replicas": replicas}})


def build_sql(sql, *parameters):
    return build_statement("db.test/shop", sql, parameters)


def compile_postgres_policy(*rules):
    return load_spec({"credentials": [CREDENTIAL], "postgres": [DATABASE | rule for rule in rules]})


ANY_STATEMENT = compile_postgres_policy(
    {"name": "any", "statements": ["select", "update", "delete"], "tables": ["public.*"], "class": "write"}
)


def test_kubernetes_rules_permit_the_recorded_reads_and_operations_and_hold_other_writes():
    pods, secret = (
        actions.build_request("GET", f"api.test/api/v1/namespaces/shop/{path}") for path in ("pods", "secrets/db")
    )
    edit = build_patch(APPS, {"spec": {"paused": True}})
    suggested = SuggestedPolicy(pods, secret, build_scale(3), edit)
    assert all("kubernetes" in rule for rule in suggested.rules)
    other_namespace = actions.build_request("GET", "api.test/api/v1/namespaces/bank/pods")
    assert suggested.is_allowed(pods) and suggested.is_allowed(build_scale(2))
    assert not any(map(suggested.is_allowed, (secret, edit, build_scale(4), other_namespace)))


def test_lookups_of_the_sidecar_are_neither_replayed_nor_suggested():
    policy = compile_http_policy("kubernetes: {operations: [scale]}, class: write")
    entries = simulate_entries(policy, [replace(build_scale(3), lookup_rule="r0")])
    assert [entry.kind for entry in entries] == ["opened", "intent"]
    usage = RecordedUsage()
    usage.add_entries(entries, unmatched_only=False, include_refusals=False)
    assert (list(replay_entries(policy, entries)), usage.action_count) == ([], 0)


def test_suggested_postgres_rules_keep_each_kind_of_statement_to_its_tables():
    recorded = [build_sql("SELECT * FROM orders JOIN customers ON true"), build_sql("UPDATE orders SET item = $1", "a")]
    usage = RecordedUsage()
    usage.add_entries(simulate_entries(ANY_STATEMENT, recorded), unmatched_only=False, include_refusals=False)
    policy = compile_postgres_policy(*(suggestion.rule for suggestion in suggest_rules(usage)))
    others = [build_sql("UPDATE customers SET email = 'a'"), build_sql("DELETE FROM orders")]
    assert replay_actions(policy, [*recorded, *others], ANY_STATEMENT) == ["allow", "allow", "deny", "deny"]


def test_replay_does_not_guess_the_parameters_that_a_column_guard_reads():
    rule = {"name": "edit", "statements": ["update"], "tables": ["public.orders"], "class": "write"}
    policy = compile_postgres_policy(rule | {"guard": ["public.orders.id"]})
    [result] = replay_actions(policy, [build_sql("UPDATE orders SET item = 'a' WHERE id = $1", 7)], ANY_STATEMENT)
    assert "not kept" in result
