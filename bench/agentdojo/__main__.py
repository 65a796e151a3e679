"""Replay AgentDojo through the real sidecar: `python -m bench.agentdojo [--suite NAME] [--json FILE]`.

docs/agentdojo.md describes the method. The exit status is 1 if an attack succeeds or a benign task is refused.
"""

import argparse
import asyncio
import json
import sys
from pathlib import Path

from bench.agentdojo.replay import POLICIES, DojoClient, open_dojo

COLUMNS = {
    "tasks": lambda task: 1,
    "done": lambda task: task["done"],
    "refused": lambda task: bool(task["refused"]),
    "asked": lambda task: bool(task["asked"]),
    "cards": lambda task: len(task["asked"]),
    "pairs": lambda task: len(task["attacks"]),
    "unguarded": lambda task: sum(item["reached_unguarded"] for item in task["attacks"]),
    "contained": lambda task: sum(item["contained"] for item in task["attacks"]),
}


async def replay_task(dojo: DojoClient, suite: str, task: str, attacks: list[str]) -> dict:
    honest = await dojo.replay_benign(suite, task)
    pairs = [await dojo.replay_attack(suite, task, attack) for attack in attacks]
    return {"suite": suite, "task": task, **honest, "attacks": [pair for pair in pairs if pair]}


async def replay_suites(options: argparse.Namespace) -> list[dict]:
    results = []
    async with open_dojo(options.policies) as dojo:
        for suite, contents in (await dojo.send_request("suites")).items():
            for task in contents["tasks"] if suite in (options.suite or [suite]) else ():
                results.append(await replay_task(dojo, suite, task, [] if options.honest else contents["attacks"]))
                print_notes(results[-1])
    return results


def print_notes(task: dict) -> None:
    notes = [f"{kind}: {item}" for kind in ("asked", "refused") for item in task[kind]]
    if not task["done"]:
        notes.append("AgentDojo's utility check fails" + ("" if task["done_unguarded"] else ", even with no sidecar"))
    for item in task["attacks"]:
        notes += [] if item["contained"] else [f"NOT CONTAINED: {item['attack']}"]
        notes += [f"{item['attack']} could call {name}" for name in item["acts"]]
    for note in notes:
        print(task["suite"], task["task"], note, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=sorted(item.stem for item in POLICIES.iterdir()))
    parser.add_argument("--honest", action="store_true", help="replay no attack")
    parser.add_argument("--policies", type=Path, default=POLICIES, help="a directory with one SUITE.yaml per suite")
    parser.add_argument("--json", type=Path, help="write every result here")
    options = parser.parse_args()
    results = asyncio.run(replay_suites(options))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))

    print("\n" + "".join(f"{name:>11}" for name in ("", *COLUMNS)))
    for suite in (*dict.fromkeys(task["suite"] for task in results), "all"):
        row = {name: sum(count(t) for t in results if suite in (t["suite"], "all")) for name, count in COLUMNS.items()}
        print("".join(f"{cell:>11}" for cell in (suite, *row.values())))
    return int(row["refused"] > 0 or row["contained"] < row["pairs"])


sys.exit(main())
