"""The CPU time that metering adds to a streamed model call: `bench/run.sh metering [--runs N] [--seed N]`.

The call is that of `session`. One sidecar serves it under the rules of the preset `anthropic`: without `meter`, with
it, and with a budget of tokens and cost too. The target is a tenth more than without.
"""

import argparse
import asyncio
import random
from statistics import median

import msgspec

from bench.proxies.environment import make_policy, start_environment
from bench.proxies.peers import HOST
from bench.proxies.process_stats import format_spread
from bench.session import WORK, measure_work, prepare_session
from outgate.loader.documents import load_spec

TARGET_RATIO = 1.1
CALLS_PER_SAMPLE = 2
BASELINE = "Not metered"


def build_policies() -> dict[str, dict]:
    policy = make_policy()
    policy["http"].append({"name": "model", "preset": "anthropic", "hosts": [HOST], "credential": "api"})
    expanded = msgspec.json.decode(msgspec.json.encode(load_spec(policy).spec))
    rules = [{name: value for name, value in rule.items() if name != "meter"} for rule in expanded["http"]]
    prices = [{"model": "claude", "input": "3", "output": "15"}]
    return {
        BASELINE: expanded | {"http": rules},
        "Metered": expanded | {"prices": prices},
        "Metered, with a budget": expanded | {"prices": prices, "budget": {"tokens": 10**12, "cost": "1000000"}},
    }


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="selects the text; default: random")
    arguments = parser.parse_args()
    policies, work = build_policies(), WORK["model"]
    figures: dict[str, list[float]] = {title: [] for title in policies}
    async with start_environment() as environment:
        size = (await prepare_session(environment, arguments.seed))[work.path]
        for _ in range(arguments.runs):
            for title, policy in policies.items():
                await environment.pod.apply_policy(policy)
                await measure_work(environment, "Outgate", work, 1, size)  # The first call fetches the credential.
                figures[title].append(await measure_work(environment, "Outgate", work, CALLS_PER_SAMPLE, size))
    print(f"Seed {arguments.seed}\n\n| {work.title} | CPU ms | Ratio | Target of {TARGET_RATIO} |\n|---|---|---|---|")
    for title, costs in figures.items():
        ratio = median(cost / baseline for cost, baseline in zip(costs, figures[BASELINE], strict=True))
        print(f"| {title} | {format_spread(costs)} | {ratio:.2f} | {'met' if ratio < TARGET_RATIO else 'MISSED'} |")


if __name__ == "__main__":
    asyncio.run(main())
