"""Files that release 0.1.0 wrote can be read without loss. Never edit or regenerate them.

Each database holds three sessions of a real sidecar (finished, revoked, and killed with a card pending), an approved
and a denied card, a store write and a lock. `responses.json` is what that release's API returned for them.
"""

import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from outgate.containment import task_tokens
from outgate_review.api.tasks import get_public_key
from outgate_review.audit.exporter import ExportCursor
from outgate_review.keys import RootKey
from outgate_review.page.oidc import LoginState
from outgate_review.schemas import User
from tests.support.postgres import postgres_fixture  # noqa: F401
from tests.support.prerequisites import require_program
from tests.support.review import run_outgate
from tests.support.review_replica import ReviewInstallation, create_database

RELEASED = Path(__file__).with_name("0.1.0")
TOKENS = json.loads((RELEASED / "tokens.json").read_text())
ROOT_KEY = RootKey((RELEASED / "review.key").read_text().strip())


@pytest.fixture
def release_clock(monkeypatch):
    """Sets the clock back to just after the files were written, so that nothing in them has expired."""
    real_time = time.time
    offset = TOKENS["time"] + 1 - real_time()
    monkeypatch.setattr(time, "time", lambda: real_time() + offset)


@pytest.fixture(params=["sqlite", "postgres"])
def directory(request):
    return RELEASED / request.param


@pytest.fixture
async def review(directory, release_clock, request, tmp_path):
    if directory.name == "sqlite":
        database = Path(shutil.copy(directory / "review.db", tmp_path))
    else:
        database = await create_database(request.getfixturevalue("postgres"))
        command = [
            require_program("psql"),
            "--quiet",
            "--set=ON_ERROR_STOP=1",
            "--file",
            directory / "review.sql",
            database,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    async with ReviewInstallation(database) as install:
        install.keys = ROOT_KEY
        yield await install.start_replica()


def select_released_fields(actual, expected):
    """`actual` without the fields that were added since `expected` was written."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {name: select_released_fields(actual[name], expected[name]) for name in actual.keys() & expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_released_fields, actual, expected, strict=True))
    return actual


def select_record_lines(export):
    return [line for line in map(json.loads, export.splitlines()) if line["type"] in ("record", "checkpoint")]


async def test_api_returns_what_the_release_returned(review, directory):
    for path, expected in json.loads((directory / "responses.json").read_text()).items():
        assert select_released_fields(await review.call_ok("GET", path), expected) == expected, path


async def test_new_export_has_the_same_records_and_verifies(review, directory, tmp_path):
    export = await review.fetch_export()
    assert select_record_lines(export) == select_record_lines((directory / "export.jsonl").read_bytes()) != []
    (tmp_path / "export.jsonl").write_bytes(export)
    _, output, _ = await run_outgate(
        "audit", "verify", "--json", tmp_path / "export.jsonl", "--key", RELEASED / "audit.pub"
    )
    assert json.loads(output)["verified"]


async def test_pending_card_can_be_approved(review):
    card = await review.wait_for_card()
    assert await review.call_ok("GET", f"/v1/approvals/{card['id']}/body") == b'{"amount":40}'
    assert (await review.submit_vote(card["id"], user="bob"))["status"] == "approved"


async def test_released_export_verifies_and_every_record_opens(directory):
    export, key = directory / "export.jsonl", ("--key", RELEASED / "audit.pub")
    status, output, _ = await run_outgate(
        "audit", "show", "--json", "--file", export, *key, "--identity", RELEASED / "review.key"
    )
    entries = json.loads(output)
    records = [line for line in select_record_lines(export.read_bytes()) if line["type"] == "record"]
    kinds = [entry["event"]["event"] for entry in entries]
    # Each session adds a first entry, and an outcome is folded into its intent's.
    outcome_count = sum("outcome" in entry for entry in entries)
    assert (status, len(entries) - kinds.count("started") + outcome_count) == (0, len(records))
    assert not {"sealed", "unreadable", "damaged"} & set(kinds)
    assert {"intent", "refused", "held", "answered", "labelled", "closed"} <= set(kinds)


def test_released_tokens_are_accepted(release_clock):
    assert ROOT_KEY.verify_token(TOKENS["ticket"], User, 60) == User(name="alice", groups=("on-call",))
    assert ROOT_KEY.verify_token(TOKENS["cursor"], ExportCursor, 60) == ExportCursor("agents", "finished")
    assert ROOT_KEY.verify_token(TOKENS["login"], LoginState, 60).destination == "/queue"
    ((_, task),) = task_tokens.verify_token(TOKENS["task"], get_public_key(ROOT_KEY), "agents/test", time.time()).tasks
    assert task.summary == "Ticket 92"


async def test_released_examples_are_valid_and_pass_their_tests():
    files = sorted((RELEASED / "examples").rglob("*.yaml"))
    suites = [file for file in files if file.name.endswith(".test.yaml")]
    status, output, errors = await run_outgate("check", *(file for file in files if file not in suites))
    assert status == 0, output + errors

    # A look-up that the task does not name no longer vouches, as the changelog says. Nothing else differs.
    _, output, _ = await run_outgate("test", *suites)
    assert "25 passed, 2 failed" in output
    assert output.count("expected allow, got approve. The reason is unvouched") == 2
