"""The wall-clock duration of each CLI command: `bench/run.sh commands`."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from bench.proxies.environment import make_policy
from bench.proxies.process_stats import format_spread
from tests.support.prerequisites import OUTGATE, ROOT

EXAMPLE = str(ROOT / "examples/ci-fixer.yaml")
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "agent", "namespace": "agents", "labels": {"outgate.dev/policy": "ci-fixer"}},
    "spec": {"serviceAccountName": "ci-fixer", "containers": [{"name": "agent", "image": "agent"}]},
}


def measure_milliseconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([OUTGATE, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - start) * 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        typical, large, pod, state = (f"{name}/{file}" for file in ("50.yaml", "5000.yaml", "pod.yaml", "state"))
        envelope = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "bench"}}
        for file, value in (
            (typical, envelope | {"spec": make_policy()}),
            (large, envelope | {"spec": make_policy(5000)}),
            (pod, POD),
        ):
            Path(file).write_text(json.dumps(value))
        commands = {
            "check, the example with every field (target 300)": ["check", EXAMPLE],
            "check, 50 rules (target 300)": ["check", typical],
            "check, 5,000 rules": ["check", large],
            "explain, the example (target 300)": ["explain", "-f", EXAMPLE, "GET", "https://packages.example.com/"],
            "explain, 50 rules (target 300)": ["explain", "-f", typical, "GET", "https://api.test/files/1k"],
            "inject": ["inject", "-f", EXAMPLE, pod],
            "vault-policy": ["vault-policy", "-f", EXAMPLE],
            "run -- true": ["run", "-f", typical, "--state", state, "--", "true"],
            "approvals list": ["approvals", "list", "--state", state],
            "audit export": ["audit", "export", "--state", state],
            "demo": ["demo"],
            "--help": ["--help"],
        }
        for title, arguments in commands.items():
            print(f"{title}: {format_spread([measure_milliseconds(arguments) for _ in range(5)])} ms")


if __name__ == "__main__":
    main()
