"""The CPU time of `diff` on two policies of 1,000 rules, as a ratio to that of `check` on both. The target is 2.

Run from the checkout: python -m bench.policy_diff [--rules N]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from bench.authoring import measure_cpu_seconds


def make_rules(rule_count: int, host_count: int, edited_count: int) -> list[dict[str, Any]]:
    """Return rules of which `edited_count`, evenly spread, have another path than the default."""
    edited = range(0, rule_count, rule_count // edited_count) if edited_count else ()
    return [
        {
            "name": f"rule-{index}",
            "hosts": [f"api-{index % host_count}.example.com"],
            "methods": ["GET", "POST"],
            "class": "write",
            "paths": [f"/service-{index}/{'orders' if index in edited else 'items'}/*", f"/service-{index}/status"],
        }
        for index in range(rule_count)
    ]


def main(options: argparse.Namespace) -> None:
    envelope = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "bench"}}
    with tempfile.TemporaryDirectory() as directory:
        files = Path(directory, "old.yaml"), Path(directory, "new.yaml")
        for host_count, edited_count in ((100, 10), (1, 10), (100, options.rules), (1, options.rules)):
            for file, count in zip(files, (0, edited_count), strict=True):
                file.write_text(json.dumps(envelope | {"spec": {"http": make_rules(options.rules, host_count, count)}}))
            baseline = measure_cpu_seconds("check", *files)
            seconds = measure_cpu_seconds("diff", *files, exit_status=1)
            print(
                f"{options.rules:,} rules on {host_count} hosts, {edited_count:,} edited: "
                f"check {baseline:.2f} s, diff {seconds:.2f} s, {seconds / baseline:.1f} times that"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rules", type=int, default=1000)
    main(parser.parse_args())
