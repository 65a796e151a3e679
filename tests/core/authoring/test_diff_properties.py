"""`compare_policies` on random edits, with `decide` as the oracle."""

import copy
import json
import os
import random
from contextlib import suppress
from itertools import product
from urllib.parse import quote

import msgspec
import pytest

from outgate.authoring import actions
from outgate.authoring.diff import examples
from outgate.authoring.diff.changes import compare_policies
from outgate.authoring.simulation import Simulation, get_credential_name
from outgate.git.push import Push
from outgate.loader.documents import load_spec
from outgate.model.base import Effect
from outgate.policy.findings import PolicyError
from outgate.protocols.postgres.authoring import build_statement
from outgate.reasons import Reason

PAIR_COUNT = 400 if os.environ.get("OUTGATE_TEST_THOROUGH") else 30
HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
HTTP_CREDENTIAL = {"name": "token", "vault": {"mount": "kv", "path": "a", "key": "k"}, "inject": {"bearer": {}}}
POSTGRES_CREDENTIAL = {"name": "db", "vault": {"mount": "kv", "path": "b"}, "inject": {"postgres": {"username": "a"}}}
SECRETS = {"vault": {"role": "bot"}, "credentials": [HTTP_CREDENTIAL, POSTGRES_CREDENTIAL]}
PERMITTING_FIELDS = (
    *("class", "labels", "trusted", "accepts", "credential"),
    *("denyColumns", "maxRows", "git.force", "graphql.fields"),
)
PATHS = ["/**", "/a", "/A", "/a/", "/a/*", "/a/**", "/a/b", "/*/b", "/**/b", "/a/b*", "/b/**", "/*"]
COMMON_CHOICES = {
    "effect": ["allow", "allow", "approve", "deny"],
    "class": ["read", "write", "disclose", "destructive"],
    "labels": [None, None, ["sensitive"]],
    "trusted": [None, None, True],
    "accepts": [None, None, None, ["untrusted"], ["sensitive"]],
}
CHOICES = {
    "http": COMMON_CHOICES
    | {
        "hosts": [["x.test"], ["x.test"], ["*.test"], ["x.test", "y.test"], ["x.test:8443"]],
        "methods": [None, None, ["GET"], ["POST"], ["GET", "POST"], ["*"]],
        "paths": [None, None, *([path] for path in PATHS), ["/a", "/b/**"]],
        "credential": [None, None, "token"],
        "upgrade": [None] * 5 + [True],
        "when": [None] * 7 + ["body.n < 5", "body.n < 9"],
        "mcp": [None] * 7 + [{"tools": ["get"]}, {"tools": ["g*"]}, {"tools": ["get", "put"]}, {"tools": ["put"]}],
    },
    "ssh": COMMON_CHOICES
    | {
        "hosts": [["x.test"], ["*.test"]],
        "users": [["a"], ["a", "b"], ["b"]],
        "commands": [None, ["ls"], ["ls *"], ["ls", "rm *"], ["rm x"]],
        "anyCommand": [None, None, True],
        "stdin": [None, None, True],
    },
    "tcp": COMMON_CHOICES | {"hosts": [["x.test:25"], ["*.test:25"], ["y.test:25"]]},
    "postgres": COMMON_CHOICES
    | {
        "hosts": [["x.test"]] * 3 + [["*.test"]],
        "credential": ["db"],
        "databases": [["a"], ["a"], ["a", "b"], ["b"], None],
        "statements": [["select"], ["select"], ["select", "update"], ["update"], ["select", "update", "delete"], None],
        "tables": [["public.t"], ["public.t"], ["public.u"], ["public.t", "public.u"], ["public.*"], None],
        "functions": [None, None, None, ["public.f"], ["public.f", "public.g"]],
        "denyColumns": [None, None, None, ["public.t.secret"]],
        "maxRows": [None, None, None, 5, 9],
    },
    "git": COMMON_CHOICES
    | {
        "hosts": [["x.test"]] * 3 + [["*.test"]],
        "git.repos": [["a/b"], ["a/b"], ["a/*"], ["a/b", "a/c"], ["**"], None],
        "git.fetch": [None, True],
        "git.push": [None, ["refs/heads/main"], ["refs/heads/**"], ["refs/heads/main", "refs/tags/v1"]],
        "git.delete": [None, None, True],
        "git.tags": [None, None, True],
        "git.pushOptions": [None, None, None, ["ci.skip"], ["ci.*"]],
        "git.force": [None, None, None, True],
    },
    "graphql": COMMON_CHOICES
    | {
        "hosts": [["x.test"]] * 3 + [["*.test"]],
        "paths": [None, None, None, ["/graphql"], ["/**"]],
        "methods": [None, None, None, ["POST"]],
        "graphql.queries": [None, None, ["get"], ["g*"], ["get", "list"], ["*"]],
        "graphql.mutations": [None, None, ["put"], ["put", "get"], ["*"]],
        "graphql.fields": [None] * 5 + [["get.id"], ["get.*"], ["get.id", "put.id"]],
    },
    "kubernetes": COMMON_CHOICES
    | {
        "hosts": [["x.test"]] * 3 + [["*.test"]],
        "kubernetes.verbs": [None, None, ["get"], ["get", "list"], ["get", "delete"], ["create"], ["patch"], ["*"]],
        "kubernetes.apiGroups": [None, None, None, [""], ["apps"], ["", "apps"]],
        "kubernetes.resources": [None, ["pods"], ["pods", "pods/log"], ["pods/*"], ["pods", "deployments"], ["*"]],
        "kubernetes.namespaces": [None, None, ["a"], ["a", "b"], ["a*"]],
        "kubernetes.names": [None, None, None, ["x"], ["x", "y"]],
        "kubernetes.operations": [None] * 9 + [["scale"], ["evict"], ["scale", "evict"]],
        "kubernetes.replicas": [None] * 14 + [{"max": 3}, {"max": 9}],
    },
}
PROTOCOL_BY_KIND = {kind: kind if kind in ("ssh", "tcp", "postgres") else "http" for kind in CHOICES}
SETTING_CHOICES = {
    "mode": [None] * 4 + ["audit"],
    "defaultEffect": [None] * 4 + ["approve"],
    "flows": [
        None,
        [{"name": "untrusted-then-act", "effect": "allow"}],
        [{"name": "untrusted-then-act", "effect": "deny"}],
        [{"name": "writes", "after": ["untrusted"], "to": {"classes": ["write"]}}],
    ],
}


def list_http_actions():
    calls = [actions.encode_mcp_body([("tools/call", {"name": name})]) for name in ("get", "put", "go")]
    requests = [("GET", b""), ("DELETE", b""), *(("POST", body) for body in (b'{"n":1}', b'{"n":7}', b"{}", *calls))]
    for host, path in product(
        ("x.test", "y.test", "z.test", "x.test:8443"), ["/", "/a", "/A", "/a/", "/a/b", "/a/bc", "/a/c/b", "/b"]
    ):
        yield from (actions.build_request(method, f"https://{host}{path}", (), body) for method, body in requests)
        yield actions.build_request("GET", f"wss://{host}{path}")


def list_ssh_actions():
    for user, host, line, stdin in product("ab", "xy", ("ls", "ls x", "rm x", "rm y", "ls; rm x", None), (False, True)):
        yield actions.build_command(f"{user}@{host}.test", line, stdin=stdin)


def list_tcp_actions():
    return (actions.build_connection(f"{host}.test:25") for host in "xyz")


def list_postgres_actions():
    statements = [
        *(f"SELECT {source}" for source in ("id FROM t", "secret FROM t", "id FROM u", "id FROM v", "t.id FROM t, u")),
        *("SELECT f()", "SELECT g() FROM t", "SELECT 1", "DELETE FROM t", "DELETE FROM u"),
        *("UPDATE t SET id = 1", "UPDATE u SET id = (SELECT t.secret FROM t)"),
    ]
    return (build_statement(url, sql) for url in ("x.test/a", "x.test/b", "y.test/a") for sql in statements)


def list_git_actions():
    refs = ("refs/heads/main", "refs/heads/x", "refs/tags/v1", "refs/tags/v2")
    updates = [
        actions.build_ref_update(ref, **options) for ref in refs for options in ({"creates": True}, {"deletes": True})
    ]
    pushes = [Push((update,)) for update in updates] + [Push((updates[0],), (name,)) for name in ("ci.skip", "ci.x")]
    for repo in ("x.test/a/b", "x.test/a/c", "x.test/c/a/b", "y.test/a/b"):
        yield from (actions.build_git_action(f"https://{repo}", push) for push in (None, *pushes))
        for service in ("upload", "receive"):
            yield actions.build_request("GET", f"https://{repo}/info/refs?service=git-{service}-pack")


def list_graphql_actions():
    queries = [
        *(f"{{ {selection} }}" for selection in ("get { id }", "get { name }", "go { id }", "list { id }")),
        *("{ get { id } list { id } }", "{ __typename }", "mutation { put { id } }", "mutation { get { id } }", "{"),
    ]
    for url, query in product(("x.test/graphql", "x.test/api/graphql", "x.test/other", "y.test/graphql"), queries):
        yield actions.build_request("POST", url, (), json.dumps({"query": query}).encode())
        yield actions.build_request("GET", f"{url}?query={quote(query)}")


def list_kubernetes_actions():
    patch_fields = [("content-type", "application/merge-patch+json")]
    for path in ("/api", "/api/v1/pods", "/api/v1/namespaces/a", "/healthz"):
        yield from (actions.build_request(method, f"x.test{path}") for method in ("GET", "DELETE"))
    for host, namespace, name in ("xax", "xay", "xbx", "xcz", "yax"):
        pods = f"{host}.test/api/v1/namespaces/{namespace}/pods"
        deployment = f"{host}.test/apis/apps/v1/namespaces/{namespace}/deployments/{name}"
        for url in (pods, f"{pods}/{name}", deployment):
            yield from (actions.build_request(method, url) for method in ("GET", "DELETE"))
        yield from (actions.build_request("GET", url) for url in (f"{pods}?watch=1", f"{pods}/{name}/log"))
        yield from (actions.build_request("POST", url, (), b"{}") for url in (pods, f"{pods}/{name}/eviction"))
        for url, replicas in product((deployment, f"{deployment}/scale"), (2, 7)):
            yield actions.build_request("PATCH", url, patch_fields, b'{"spec":{"replicas":%d}}' % replicas)


ACTION_LISTS = {
    "http": list_http_actions,
    "ssh": list_ssh_actions,
    "tcp": list_tcp_actions,
    "postgres": list_postgres_actions,
    "git": list_git_actions,
    "graphql": list_graphql_actions,
    "kubernetes": list_kubernetes_actions,
}


def build_rule(kind, choice):
    """A dotted name in `choice` is a field of a matcher's block."""
    denies = choice["effect"] == "deny"
    rule = {"hostKeys": [HOST_KEY]} if kind == "ssh" and not denies else {}
    for name, value in choice.items():
        if value and not (denies and name in PERMITTING_FIELDS):
            block, _, field = name.rpartition(".")
            (rule.setdefault(block, {}) if block else rule)[field] = value
    return rule


def build_policy(kind, choices, settings):
    rules = [{"name": f"rule{index}", **build_rule(kind, choice)} for index, choice in enumerate(choices)]
    spec = {name: value for name, value in settings.items() if value}
    return load_spec(spec | SECRETS | {PROTOCOL_BY_KIND[kind]: rules})


def choose_fields(rng, choices):
    return {name: rng.choice(values) for name, values in choices.items()}


def generate_rule(rng, kind):
    while True:
        with suppress(PolicyError):
            build_policy(kind, [choice := choose_fields(rng, CHOICES[kind])], {})
            return choice


def generate_pair(rng, kind, valid_rules):
    """Return the rules and settings of a policy, and those of an edited copy."""
    old = [dict(rng.choice(valid_rules)) for _ in range(rng.randint(1, 4))], choose_fields(rng, SETTING_CHOICES)
    rules, settings = new = copy.deepcopy(old)
    for _ in range(rng.randint(1, 2)):
        edit = rng.random()
        if edit < 0.15 or not rules:
            rules.insert(rng.randint(0, len(rules)), dict(rng.choice(valid_rules)))
        elif edit < 0.35:
            rules.pop(rng.randrange(len(rules)))
        elif edit < 0.5:
            rng.shuffle(rules)
        else:
            target, choices = (settings, SETTING_CHOICES) if edit < 0.57 else (rng.choice(rules), CHOICES[kind])
            name = rng.choice(list(choices))
            target[name] = rng.choice(choices[name])
    return old, new


def find_widened_action(old, new, all_actions):
    """Return an action that `new` treats less strictly, by its effect, its credential or the labels that it gives."""
    old_session, new_session, rank = Simulation(old), Simulation(new), list(Effect).index
    label_sets = [labels for labels in ({}, {"untrusted"}, {"sensitive"}) if old.containment.labels.issuperset(labels)]
    for action, labels in product(all_actions, label_sets):
        if (after := new_session.evaluate_action(action, labels)).effect is Effect.DENY:
            continue
        before = old_session.evaluate_action(action, labels)
        if before.reason is Reason.AMBIGUOUS and before.rule:
            # A request that is refused for its spelling alone is compared with the rule that it could have avoided.
            if rank(after.effect) >= rank(before.rule.effect):
                continue
        elif (
            rank(after.effect) >= rank(before.effect)
            and get_credential_name(after) in (None, get_credential_name(before))
            and after.labels >= before.labels
        ):
            continue
        return f"{action} {labels}: was {before.reason}, now {after.reason}"
    return None


@pytest.mark.parametrize("kind", CHOICES)
def test_no_widening_is_missed_in_random_edits(kind, monkeypatch):
    # An example only turns "unknown" into "widened", and the search for one takes most of the time.
    monkeypatch.setattr(examples, "MAX_EXAMPLES", 1)
    rng, all_actions, safe_count, widened_count = random.Random(25), list(ACTION_LISTS[kind]()), 0, 0
    pair_count = PAIR_COUNT * (3 if kind == "http" else 1)
    valid_rules = [generate_rule(rng, kind) for _ in range(pair_count)]
    while min(safe_count, widened_count) < pair_count / 3:
        try:
            old, new = (build_policy(kind, *side) for side in generate_pair(rng, kind, valid_rules))
        except PolicyError:
            continue
        if old.spec == new.spec:
            continue
        if any(change.kind != "narrowed" for change in compare_policies(old, new)):
            widened_count += 1
            continue
        safe_count += 1
        widening = find_widened_action(old, new, all_actions)
        assert widening is None, [msgspec.json.encode(side.spec) for side in (old, new)]
