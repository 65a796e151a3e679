import time

import aiohttp
import jsonschema_rs
import pytest

from outgate.events import Loaded
from outgate.model.spec import Spec
from outgate.task import Task
from outgate.wire.policies import PolicyUpload, compute_hash, encode_document
from outgate.wire.shared_state import StoreSubscription, StoreWrite, StoreWriteList
from outgate_review.auth import TICKET_HEADER, TICKET_TTL_SECONDS
from outgate_review.keys import RootKey, generate_key
from outgate_review.page.oidc import LoginState
from outgate_review.schemas import User
from tests.support.review_replica import on_both_databases
from tests.support.review_sidecar import TRACE, make_card

HOSTILE = "a\x00b\x1b[2Jc\u202ed\u200be\U000e0041\r"
ESCAPED = "a<U+0000>b<U+001B>[2Jc<U+202E>d<U+200B>e<U+E0041><U+000D>"


async def test_every_operation_but_logging_in_needs_a_current_ticket_of_this_install(review, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda now=time.time(): now - TICKET_TTL_SECONDS - 5)  # noqa: B008
        old = review.keys.issue_token(User(name="alice"))
    tickets = [
        "",
        "é",
        old,
        RootKey(generate_key()).issue_token(User(name="alice")),
        review.keys.issue_token(LoginState("/")),
    ]
    paths = (await review.call_ok("GET", "/v1/openapi.json"))["paths"]
    operations = [(method, path) for path in paths for method in paths[path] if paths[path][method].get("security")]
    assert len(operations) == len(paths) - 2
    async with aiohttp.ClientSession(review.url) as http:
        for method, path in operations:
            for ticket in tickets:
                async with http.request(
                    method, path.format(id="x", namespace="x", name="x", sha256="x"), headers={TICKET_HEADER: ticket}
                ) as response:
                    assert response.status == 401, (method, path)


async def test_responses_match_the_openapi_description(review):
    sidecar = await review.connect_sidecar()
    id = await sidecar.submit_card(make_card(body=b"text", details=(("a", "b"),), trace=TRACE))
    await sidecar.send(
        StoreSubscription(
            ask=1, store="notes", mark=StoreWrite(target="POST /", labels=TRACE.labels, values=TRACE.values)
        )
    )
    await sidecar.receive_message(StoreWriteList)
    sha256 = compute_hash(document := encode_document("ci-fixer", "", Spec()))
    await sidecar.send(PolicyUpload(document))
    await sidecar.record_events(Loaded("uid", 1, 1, False, sha256))
    await review.submit_vote(id, "stop")
    await review.lock("agents")
    description = await review.call_ok("GET", "/v1/openapi.json")
    checked = 0
    for path, item in description["paths"].items():
        if (
            content := item.get("get", {})
            .get("responses", {})
            .get("200", {})
            .get("content", {})
            .get("application/json")
        ):
            address = path.format(
                id=sidecar.session if "sessions" in path else id, namespace="agents", name="notes", sha256=sha256
            )
            result = await review.call_ok("GET", address + "?status=all")
            assert result
            jsonschema_rs.validate(content["schema"] | {"components": description["components"]}, result)
            checked += 1
    assert checked == 14


@on_both_databases
async def test_control_and_invisible_characters_are_escaped_in_every_field(review):
    sidecar = await review.connect_sidecar(task=Task(HOSTILE, HOSTILE, {HOSTILE: HOSTILE}))
    texts = dict.fromkeys(("target", "why", "rule", "credential", "justification", "protocol"), HOSTILE)
    id = await sidecar.submit_card(make_card(**texts, details=((HOSTILE, HOSTILE),), body=HOSTILE.encode() + b"\xff"))
    await review.submit_vote(id, "deny", HOSTILE, user=HOSTILE)
    approval = await review.get_card(id)
    assert {approval[field] for field in (*texts, "comment")} == {ESCAPED}
    assert approval["details"] == [[ESCAPED, ESCAPED]]
    assert approval["task"] == {"summary": ESCAPED, "principal": ESCAPED, "params": {ESCAPED: ESCAPED}}
    assert (approval["body"]["text"], approval["votes"][0]["by"]) == (ESCAPED + "\\xff", ESCAPED)


async def test_task_that_exceeds_its_limit_after_escaping_is_truncated(review):
    await review.connect_sidecar(task=Task("\u202e" * 8192, "\u202e" * 256))
    assert (await review.list_sessions())[0]["task"]["summary"].endswith("[cut]")


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_bad_input_gets_a_problem_that_names_the_cause(review):
    id = await (await review.connect_sidecar()).submit_card(make_card())
    for method, path, body, status, cause in [
        ("GET", "approvals?limit=0", None, 400, "limit"),
        ("GET", "approvals?status=open", None, 400, "status"),
        ("GET", "approvals?before=nan", None, 400, "before"),
        ("GET", "approvals?session=%00", None, 400, "session"),
        ("GET", "approvals/%00", None, 404, "no approval"),
        ("GET", "sessions/%ff%00", None, 404, "no session"),
        ("GET", "records?namespace=%00", None, 400, "namespace"),
        ("GET", "stores/agents/%00", None, 404, "no store"),
        ("GET", "nothing", None, 404, "Not Found"),
        ("POST", "approvals/%00/decisions", {"decision": "deny"}, 404, "no approval"),
        ("POST", f"approvals/{id}/decisions", {}, 400, "decision"),
        ("POST", f"approvals/{id}/decisions", {"decision": "yes"}, 400, "'yes'"),
        ("POST", f"approvals/{id}/decisions", {"decision": "deny", "comment": "x" * 2001}, 400, "2000"),
        ("POST", f"approvals/{id}/decisions", {"comment": "x" * 2**20}, 413, "size"),
        ("POST", "lock", {}, 400, "namespace"),
        ("POST", "lock", {"namespace": "", "policy": "x"}, 400, "needs its namespace"),
        ("POST", "lock", {"namespace": "Agents"}, 400, "namespace"),
        ("POST", "lock", {"namespace": "agents\n"}, 400, "namespace"),
        ("POST", "channels/none", {}, 404, "no channel"),
    ]:
        actual_status, problem = await review.call_api(method, f"/v1/{path}", body)
        assert (actual_status, cause in problem["detail"]) == (status, True), (path, problem)
    assert (await review.get_card(id))["status"] == "pending"


async def test_lists_are_paged_by_time(review):
    sidecar = await review.connect_sidecar()
    ids = [await sidecar.submit_card(make_card()) for _ in range(3)]
    first = await review.call_ok("GET", "/v1/approvals?limit=2")
    second = await review.call_ok("GET", f"/v1/approvals?limit=2&before={first[-1]['created']}")
    assert [approval["id"] for approval in first + second] == ids[::-1]
