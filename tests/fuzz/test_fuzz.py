import os
import subprocess
import sys

import pytest

from tests.fuzz.actions import evaluate_request
from tests.fuzz.registry import TARGETS
from tests.support.prerequisites import ROOT

RUN_COUNT = 5000


def test_seeded_run_of_all_targets_finds_no_bug(tmp_path):
    pytest.importorskip("atheris")
    # libFuzzer limits the peak RSS, which a direct child would inherit from pytest. `timeout` forks in between.
    command = ["timeout", "600", sys.executable, "-m", "tests.fuzz", tmp_path / "corpus"]
    command += ["-seed=1", f"-runs={RUN_COUNT}"]
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert f"Done {RUN_COUNT} runs" in result.stderr


@pytest.mark.parametrize("name", ["graphql", "mcp", "kubernetes", "grpc", "git"])
def test_each_matcher_has_seed_that_it_allows(name):
    decisions = [evaluate_request(f"{name}.test", seed)[1] for seed in TARGETS[name][1]]
    assert any(decision.effect == "allow" and decision.parts for decision in decisions)
