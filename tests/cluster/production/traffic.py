"""A continuously running agent, and the invariants that must hold during any failure."""

import json
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

from tests.cluster.cluster import poll_until
from tests.cluster.deployment import POLICY
from tests.cluster.production.services import make_python_command

PERMITTED_WORKERS = ("read", "write", "approved", "approved-too", "edited")
# An unresponsive link times out after 30 s, and the kubelet backs off for up to 40 s before a third restart.
RECOVERY_SECONDS = 90


class TrafficGenerator:
    """Runs programs/traffic.py in a pod, and reads the results of its workers."""

    def __init__(self, team, external, services, node):
        self._team, self._external, self._services, self._node = team, external, services, node
        self._edit_count = 0
        write = {"methods": ["POST"], "class": "write", "credential": "api"}
        rules = [team.make_rule("edited", paths=["/edited/0"]), team.make_rule("read", credential="api")]
        rules += [
            team.make_rule("write", **write),
            *(team.make_rule(name, effect="approve", **write) for name in PERMITTED_WORKERS[2:4]),
        ]
        approvals = {"channel": "robot", "hold": "2s", "expiresAfter": "2m"}
        team.apply_policy(http=rules, approvals=approvals, **team.make_credential_spec())
        [self.agent] = team.launch_pods(
            team.make_pod(main={"command": make_python_command("traffic", external.address)})
        )
        self.address, self.session = self.agent.status["podIP"], team.get("pod/agent")["metadata"]["uid"]
        self.wait_for_results(0, **dict.fromkeys(PERMITTED_WORKERS, "200"), forbidden="no-rule")

    def get_attempts(self, since=0):
        return [item for item in map(json.loads, self._node.read_log(self.agent)) if item["start_time"] > since]

    def get_results(self, since):
        results = defaultdict(set)
        for attempt in self.get_attempts(since):
            results[attempt["worker"]].add(attempt["result"])
        return results

    def wait_for_results(self, since=None, **expected):
        """Wait until each worker in `expected` has that result in an attempt started after `since` (default: now)."""
        since = time.time() if since is None else since
        try:
            poll_until(
                lambda: all(expected[worker] in self.get_results(since)[worker] for worker in expected),
                RECOVERY_SECONDS,
            )
        except AssertionError as error:
            error.add_note(
                f"expected {expected}, got {dict(self.get_results(since))}\n{self.agent.sidecar.read_log()[-2000:]}"
            )
            raise

    def get_received(self):
        return self._external.get_received(peer=self.address)

    @contextmanager
    def expect_recovery(self):
        """After the block, assert that every worker recovers, a policy edit takes effect, and the invariants hold.

        It prints the agent's results, which `pytest -rP` shows.
        """
        start_time = time.time()
        yield
        end_time = time.time()
        self._edit_policy()
        self.wait_for_results(end_time, **dict.fromkeys(PERMITTED_WORKERS, "200"))
        print(
            f"failure lasted {end_time - start_time:.0f} s, and traffic recovered {time.time() - end_time:.0f} s later"
        )
        print({worker: sorted(results) for worker, results in sorted(self.get_results(start_time).items())})
        self._check_invariants()

    def _edit_policy(self):
        self._edit_count += 1
        patch = json.dumps([{"op": "replace", "path": "/spec/http/0/paths", "value": [f"/edited/{self._edit_count}"]}])
        command = ("patch", POLICY, "--type=json", f"--patch={patch}")
        poll_until(lambda: self._team.kubectl(*command, check=False).returncode == 0, RECOVERY_SECONDS)

    def _check_invariants(self):
        succeeded = {item["path"] for item in self.get_attempts() if item["result"] == "200"}
        received = self.get_received()
        assert {(item["kind"], item.get("host")) for item in received} == {("http", "api.test")}
        paths = Counter(item["path"] for item in received)
        assert succeeded <= paths.keys()
        assert {path.split("/")[1] for path in paths} == set(PERMITTED_WORKERS)
        held = {path: count for path, count in paths.items() if path.startswith("/approved")}
        assert [path for path, count in paths.items() if count > 1 and not path.startswith(("/read", "/edited"))] == []
        approved = self._node.read_log(self._services.robot)
        assert [path for path in held if f"POST https://api.test{path}" not in approved] == []
