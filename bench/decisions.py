"""The latency of `decide`: 5,000 rules against 50, and rules that inspect content against a plain rule."""

import json
import timeit
from itertools import cycle, islice

from outgate.action import Destination
from outgate.decide import decide
from outgate.loader.documents import load_spec
from outgate.protocols.http.action import HttpAction
from outgate.state import State

CALL_COUNT = 5000
HEADERS = {b"content-type": b"application/json", b"x-team": b"sre", **{b"h%d" % index: b"v" for index in range(6)}}


def make_request(host="api.test", path="/", body=None):
    data = b"" if body is None else json.dumps(body).encode()
    return HttpAction(Destination("https", host, 443), "GET" if body is None else "POST", path, HEADERS, data)


def measure_microseconds(rules, actions):
    named = [{"name": f"r{index}", "hosts": ["api.test"], **rule} for index, rule in enumerate(rules)]
    policy, state, actions = load_spec({"http": named}), State(), list(islice(cycle(actions), CALL_COUNT))
    assert all(decide(policy, state, action, 0).effect == "allow" for action in actions)
    runs = timeit.repeat(lambda: [decide(policy, state, action, 0) for action in actions], number=1, repeat=9)
    return min(runs) / CALL_COUNT * 1e6


def main():
    """Both policy sizes get the same traffic: 50 targets, distributed evenly over the rules."""
    for name, rule, action in (
        ("one host", lambda n: {"paths": [f"/v1/r{n}/**"]}, lambda n: make_request(path=f"/v1/r{n}/x")),
        ("many hosts", lambda n: {"hosts": [f"h{n}.test"]}, lambda n: make_request(host=f"h{n}.test")),
    ):
        few, many = (measure_microseconds(map(rule, range(n)), map(action, range(0, n, n // 50))) for n in (50, 5000))
        print(f"{name}: {few:.2f} us with 50 rules, {many:.2f} with 5,000, ratio {many / few:.2f}")

    post = {"methods": ["POST"], "class": "read"}
    calls = [{"id": n, "method": "tools/call", "params": {"name": "a", "arguments": {"q": "x" * 900}}} for n in (1, 2)]
    for name, rule in (
        ("plain", post),
        ("when, on a header", {**post, "when": "headers['x-team'] == 'sre'"}),
        ("when, on a 1 KiB body", {**post, "when": "body.method == 'tools/call'"}),
        ("schema", {**post, "schema": {"required": ["method"]}}),
        ("mcp", {**post, "mcp": {"tools": ["a"]}}),
    ):
        print(
            f"{name}: {measure_microseconds([rule], [make_request(path='/mcp', body=call) for call in calls]):.2f} us"
        )


if __name__ == "__main__":
    main()
