"""No policy permits an action beyond its ceilings. The oracle reads the ceiling's YAML, and shares no code with it."""

import os
import random
from collections import Counter
from fnmatch import fnmatch
from ipaddress import ip_address, ip_network

import msgspec

from outgate.action import Action
from outgate.decide import decide
from outgate.loader.ceilings import apply_ceilings, load_ceiling
from outgate.loader.compiler import compile_policy
from outgate.loader.documents import load_spec
from outgate.model.credentials import get_members
from outgate.model.spec import Spec
from outgate.policy.findings import PolicyError
from outgate.policy.hosts import parse_destination
from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.ssh.action import ForwardAction, SshAction
from outgate.state import State
from tests.core.loader.test_ceilings import HOST_KEY
from tests.support.session import build_request

POLICY_COUNT = 5000 if os.environ.get("OUTGATE_TEST_THOROUGH") else 250
HOSTS = ["a.test", "b.test", "x.a.test", "10.0.0.1"]
PATTERNS = [*HOSTS, "*.test", "*.a.test", "10.0.0.0/8"]
CLASSES = ["read", "write", "disclose", "destructive"]
EFFECTS = ["allow", "approve", "deny"]
SECRET = "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"
INJECTIONS = {"shared": {"bearer": {}}, "own": {"header": {"name": "x-key"}}, "login": {"postgres": {"username": "a"}}}


def choose_fields(rng, probability, **choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < probability}


def generate_policy(rng):
    def generate_rule(name, suffix="", patterns=(*PATTERNS, "*"), **fields):
        hosts = [host + suffix for host in rng.sample(patterns, 2)]
        options = choose_fields(rng, 0.25, effect=["approve"], trusted=[True], accepts=[["untrusted"]])
        return {"name": name, "hosts": hosts, "class": rng.choice(["read", *CLASSES]), **options, **fields}

    methods = [["*"], ["GET", "POST"], ["DELETE"], ["GET"]]
    http = [
        generate_rule(f"h{index}", methods=rng.choice(methods))
        | choose_fields(rng, 0.2, credential=["shared", ["own", "shared"]], paths=[["/search"], ["/**"]])
        | choose_fields(rng, 0.1, graphql=[{"queries": ["*"]}])
        for index in range(rng.randint(1, 3))
    ]
    login = {"users": ["a"], "hostKeys": [HOST_KEY], "commands": ["rm *"], "forward": [f"{rng.choice(HOSTS)}:99"]}
    database = {"databases": ["d"], "statements": ["delete"], "tables": ["public.t"], "credential": "login"}
    return {
        "vault": {"role": "blue.bot"},
        "credentials": [
            {"name": name, "vault": {"mount": "kv", "path": name, "key": "k"}, "inject": inject}
            for name, inject in INJECTIONS.items()
        ],
        "http": http,
        **choose_fields(
            rng,
            0.35,
            ssh=[[generate_rule("ssh", **login)]],
            tcp=[[generate_rule("tcp", ":99", HOSTS)]],
            postgres=[[generate_rule("sql", patterns=PATTERNS, **database)]],
            mode=["audit"],
            defaultEffect=["approve"],
            signals=[{"secrets": False}],
            budget=[{"requests": 100}, {"write": 100}],
            approvals=[{"approvers": {"users": ["ann", "eve"]}}, {"approvers": {"groups": ["devs"]}}],
            flows=[
                [{"name": "untrusted-then-act", **override}]
                for override in ({"effect": "allow"}, {"to": {"classes": ["write"]}}, {"after": ["sensitive"]})
            ],
        ),
    }


def generate_ceiling(rng):
    return choose_fields(
        rng,
        0.3,
        deniedHosts=[rng.sample(PATTERNS, 1)],
        allowedHosts=[rng.sample(PATTERNS, 3)],
        credentialHosts=[
            [{"vaultPaths": [f"kv/data/{name}"], "hosts": rng.sample(PATTERNS, 4)}] for name in INJECTIONS
        ],
        approvalAbove=["read", "read", "write"],
        readExceptions=[[{"hosts": ["*.test"], "methods": ["POST"], "paths": ["/search"]}]],
        forbidAuditMode=[True],
        requiredFlows=[[{"name": "untrusted-then-act", "effect": effect}] for effect in ("approve", "deny")],
        trustedHosts=[["a.test", "b.test"]],
        requiredSignals=[["secrets"]],
        requiredBudget=[{"requests": 5}],
        requiredApprovals=[{"approvers": {"users": ["ann", "bob"]}}],
    )


def generate_actions(host):
    """Yield each action, whether it writes, and the hosts that it reaches."""
    yield build_request("GET", f"https://{host}/"), False, [host]
    yield build_request("GET", f"https://{host}/?q={SECRET}"), False, [host]
    yield build_request("GET", f"https://{host}/?_method=DELETE"), True, [host]
    yield build_request("DELETE", f"https://{host}/graphql", {"query": "{ a }"}), True, [host]
    for method, path in (("POST", "search"), ("POST", "orders"), ("DELETE", "search")):
        yield build_request(method, f"https://{host}/{path}", {}), True, [host]
    yield Action(parse_destination("tcp", f"{host}:99")), True, [host]
    yield SshAction(parse_destination("ssh", host), "a", "rm x"), True, [host]
    yield PostgresAction(parse_destination("postgres", host), "d", "DELETE FROM public.t"), True, [host]
    for target in HOSTS:
        yield (
            ForwardAction(parse_destination("ssh", host), "a", parse_destination("tcp", f"{target}:99")),
            True,
            [host, target],
        )


def is_listed(host, patterns):
    return any(
        host[0].isdigit() and ip_address(host) in ip_network(pattern) if "/" in pattern else fnmatch(host, pattern)
        for pattern in patterns
    )


def check_bounds(ceiling, action, is_write, hosts, state, decision):
    """Yield the name of each bound that applies to a permitted action, and whether it is kept."""
    # A relayed SSH connection is encrypted, so only its server is known.
    hosts = hosts if decision.rule else hosts[:1]
    is_held = decision.effect == "approve"
    if "deniedHosts" in ceiling:
        yield "deniedHosts", not any(is_listed(host, ceiling["deniedHosts"]) for host in hosts)
    if "allowedHosts" in ceiling:
        yield "allowedHosts", all(is_listed(host, ceiling["allowedHosts"]) for host in hosts)
    for binding in ceiling.get("credentialHosts", ()):
        for credential in get_members(decision.rule and decision.rule.credential):
            if f"kv/data/{credential.name}" in binding["vaultPaths"]:
                yield "credentialHosts", is_listed(hosts[0], binding["hosts"])
    if "approvalAbove" in ceiling:
        is_search = action.format_summary().startswith("POST") and action.target == "/search"
        is_excepted = "readExceptions" in ceiling and is_search and hosts[0].endswith(".test")
        if max(CLASSES.index(decision.class_), is_write and not is_excepted) > CLASSES.index(ceiling["approvalAbove"]):
            yield "approvalAbove", is_held
    if "forbidAuditMode" in ceiling:
        yield "forbidAuditMode", decision.reason != "audit-mode"
    for flow in ceiling.get("requiredFlows", ()) if hosts[0] not in ceiling.get("trustedHosts", ()) else ():
        yield "trustedHosts", "untrusted" in decision.labels
        if state.labels and decision.class_ in CLASSES[2:]:
            yield "requiredFlows", is_held and flow["effect"] == "approve"
    if "requiredSignals" in ceiling and SECRET in getattr(action, "target", ""):
        yield "requiredSignals", is_held
    if "requiredBudget" in ceiling:
        yield "requiredBudget", not state.spent


def test_no_policy_permits_an_action_beyond_its_ceilings():
    rng, check_counts = random.Random(25), Counter()
    for _ in range(POLICY_COUNT):
        spec, ceilings = generate_policy(rng), [generate_ceiling(rng) for _ in range(rng.randint(1, 2))]
        try:
            unbounded = load_spec(spec)
        except PolicyError:
            continue
        loaded = [load_ceiling(f"c{index}", ceiling) for index, ceiling in enumerate(ceilings)]
        manifest = msgspec.json.encode(apply_ceilings(unbounded.spec, "blue", loaded).spec)
        bounded = compile_policy(msgspec.json.decode(manifest, type=Spec))
        if any("requiredApprovals" in ceiling for ceiling in ceilings):
            approvers = bounded.spec.approvals.approvers
            assert set(approvers.users) <= {"ann", "bob"}
            assert not approvers.groups
        for action, is_write, hosts in (item for host in HOSTS for item in generate_actions(host)):
            labels, spent = rng.choice([(), ("untrusted",)]), rng.choice([{}, {}, {"requests": {0: 5}}])
            state = State(admitted=True, labels=frozenset(labels), spent=spent)
            decision, context = decide(bounded, state, action, 0), (spec, ceilings, action, state)
            if decision.effect == "deny":
                continue
            assert EFFECTS.index(decision.effect) >= EFFECTS.index(decide(unbounded, state, action, 0).effect), context
            for ceiling in ceilings:
                for bound, is_kept in check_bounds(ceiling, action, is_write, hosts, state, decision):
                    assert is_kept, (bound, decision, context)
                    check_counts.update([bound, action.protocol])
    assert len(check_counts) == 9 + 4, check_counts
