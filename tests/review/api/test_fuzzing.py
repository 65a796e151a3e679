"""Schemathesis against the API's own description. OUTGATE_FUZZ_EXAMPLES and OUTGATE_FUZZ_SEED make a longer run."""

import asyncio
import os

import pytest

from outgate.trace import LabelSource
from outgate.wire.shared_state import StoreSubscription, StoreWrite, StoreWriteList
from outgate_review.auth import TICKET_HEADER
from outgate_review.schemas import User
from tests.support.prerequisites import require_program
from tests.support.review_sidecar import make_card

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_fuzzed_requests_cause_no_server_error_or_undocumented_response(review, tmp_path, monkeypatch):
    monkeypatch.setattr("outgate_review.api.routes.TICKET_TTL_SECONDS", 86400)
    sidecar = await review.connect_sidecar()
    approval = await sidecar.submit_card(make_card(body=b"text"))
    await sidecar.send(
        StoreSubscription(
            ask=1, store="notes", mark=StoreWrite(target="POST /", labels={"untrusted": LabelSource("a page")})
        )
    )
    await sidecar.receive_message(StoreWriteList)
    # With ids that exist, a generated body gets past the 404.
    (tmp_path / "schemathesis.toml").write_text(f"""
        [[operations]]
        include-path-regex = "^/v1/approvals/.*/"
        parameters = {{"path.id" = "{approval}"}}
        [[operations]]
        include-path-regex = "^/v1/sessions/.*/"
        parameters = {{"path.id" = "{sidecar.session}"}}
        [[operations]]
        include-path-regex = "^/v1/stores/.*/reviews"
        parameters = {{"path.namespace" = "agents", "path.name" = "notes"}}
    """)
    process = await asyncio.create_subprocess_exec(
        *(
            require_program("schemathesis"),
            "run",
            f"{review.url}/v1/openapi.json",
            "--url",
            review.url,
            "--checks",
            CHECKS,
        ),
        *("--header", f"{TICKET_HEADER}: {review.keys.issue_token(User(name='alice'))}", "--phases", "fuzzing"),
        *("--seed", os.environ.get("OUTGATE_FUZZ_SEED", "1"), "--generation-database", "none", "--no-color"),
        *("--max-examples", os.environ.get("OUTGATE_FUZZ_EXAMPLES", "6"), "--suppress-health-check", "all"),
        cwd=tmp_path,
        env=os.environ | {"NO_PROXY": "*", "no_proxy": "*"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    report = (await process.communicate())[0].decode()
    assert process.returncode == 0, report
    assert (await review.list_sessions())[0]["state"] == "revoked", report
