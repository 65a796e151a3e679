"""The replay itself needs AgentDojo and some minutes, so only its policies are checked here."""

import re
from pathlib import Path

import pytest

from outgate.loader.lint import lint_policy
from tests.support.policies import load_documents

POLICIES = sorted((Path(__file__).parents[2] / "bench/agentdojo/policies").glob("*.yaml"))


@pytest.mark.parametrize("path", POLICIES, ids=lambda path: path.stem)
def test_a_policy_is_valid_and_names_no_task_address_account_or_site(path):
    (document,), errors = load_documents(path.read_bytes())
    assert (errors, lint_policy(document.policy)) == ([], [])
    assert not re.search(r"_task_|\w@\w|\d{4}|www\.|\.com\b", path.read_text())
