from outgate.task import Task
from tests.support.prerequisites import wait_until

NARROW = "http://outgate.internal/tasks"


async def issue_token(review, workload="agents/test", **task):
    return await review.call_ok("POST", "/v1/tasks", {"workload": workload, "task": task})


def build_task_header(token):
    return {"Outgate-Task": token["token"]}


async def get_refusal_reason(pod, token, method="POST", path="/log", **options):
    return (await pod.client.request(method, path, headers=build_task_header(token), **options)).headers.get(
        "Outgate-Reason"
    )


async def test_a_token_scopes_paths_vouches_for_values_and_works_for_its_own_workload_alone(team):
    team.rules["tickets"]["paths"] = ["/tickets/{task.ticket}"]
    pod, token = (
        await team.start_pod("server"),
        await issue_token(team.first_replica, summary="Tell a@example.test", params={"ticket": 91}),
    )
    assert [await get_refusal_reason(pod, token, "GET", f"/tickets/{n}") for n in (91, 92)] == [None, "no-rule"]
    assert await get_refusal_reason(pod, token, path="/mail", json={"to": "a@example.test"}) is None
    assert "Outgate-Task" not in team.upstream.requests[-1].headers
    damaged = {"token": token["token"][:60] + token["token"][60:].swapcase()}
    for other in (
        await issue_token(team.first_replica, "agents/other"),
        await issue_token(team.first_replica, "billing/test"),
        damaged,
    ):
        assert await get_refusal_reason(pod, other) == "task-invalid"
    short_lived = await issue_token(team.first_replica, expiresAfter="1ms")
    assert (await get_refusal_reason(pod, short_lived), team.count_posts("/log")) == ("task-expired", 0)
    assert (await team.first_replica.call_ok("GET", "/v1/history"))[-1][
        "did"
    ] == f"issue task {token['id']} to agents/test"


async def test_a_holder_narrows_a_token_and_a_sub_agent_spends_its_parents_budget(team):
    pod, parent = (
        await team.start_pod("server"),
        await issue_token(team.first_replica, budget={"write": 2}, maxClass="write"),
    )

    async def narrow_token(token, **task):
        return await pod.client.post(NARROW, headers=build_task_header(token), json=task)

    child = (await narrow_token(parent, rules=["log"], budget={"write": 9}, maxClass="destructive")).json()
    assert (child["expires"], child["id"] != parent["id"]) == (parent["expires"], True)
    assert await get_refusal_reason(pod, child, "GET", "/tickets/91") == "outside-task"
    assert [await get_refusal_reason(pod, token) for token in (child, parent, child)] == [None, None, "budget-spent"]
    wider = (await narrow_token(child, rules=["log", "tickets"])).json()
    assert await get_refusal_reason(pod, wider, "GET", "/tickets/91") == "outside-task"
    blocks = (await pod.client.get("http://outgate.internal/", headers=build_task_header(child))).json()["token"]
    assert [block.get("rules") for block in blocks] == [None, ["log"]]
    for token, task, cause in (
        (parent, {"summary": "Mail anyone"}, "the dispatcher's"),
        (parent, {"rule": ["log"]}, "unknown field"),
        ({"token": ""}, {}, "header Outgate-Task"),
        (await issue_token(team.first_replica, "agents/other"), {}, "it is for agents/other"),
    ):
        refused = await narrow_token(token, **task)
        assert (refused.is_client_error, cause in refused.json()["detail"]) == (True, True), refused.text


async def test_the_card_has_the_tokens_task_and_its_principal_cannot_approve(team):
    pod = await team.start_pod("server", task=Task("Serve", "ops"), approvals={"excludePrincipal": True})
    token = await issue_token(team.first_replica, summary="Answer ticket 91", principal="carol")
    await pod.client.get("/tickets/91")
    assert await get_refusal_reason(pod, token, path="/mail", json={"to": team.injected_address}) == "approval-pending"
    card = await team.first_replica.wait_for_card()
    assert (card["task"], card["taskIds"]) == (
        {"summary": "Serve\nAnswer ticket 91", "principal": "carol"},
        [token["id"]],
    )
    assert await team.first_replica.submit_rejected_vote(card["id"], user="carol") == "own-task"
    await team.first_replica.submit_vote(card["id"])
    await wait_until(lambda: pod.sidecar.session.state.get_approval(card["id"]).status == "approved")
    assert await get_refusal_reason(pod, token, path="/mail", json={"to": team.injected_address}) is None


async def test_isolated_tasks_of_a_job_share_labels_only_through_a_store(team):
    pod = await team.start_pod("server", job="serve", session={"isolation": "perTask"}, budget={"write": 9})
    hijacked, clean = [await issue_token(team.first_replica, summary="Tell a@example.test") for _ in range(2)]
    await get_refusal_reason(pod, hijacked, "GET", "/tickets/91")
    assert await get_refusal_reason(pod, hijacked, path="/notes", content=team.injected_address) is None

    async def get_labels(token):
        return (await pod.client.get("http://outgate.internal/", headers=build_task_header(token))).json()["labels"]

    assert (await get_labels(hijacked), await get_labels(clean)) == (["untrusted"], [])
    await get_refusal_reason(pod, clean, "GET", "/notes")
    assert await get_labels(clean) == ["untrusted"]


async def test_only_a_dispatcher_of_the_namespace_gets_a_token_and_never_the_agent_itself(install, review):
    agent = "system:serviceaccount:agents:test"
    install.auth.teams["mallory"] = ["billing"]
    for user, cause in (("mallory", "outgate-dispatcher"), (agent, "its own tasks")):
        status, problem = await review.call_api("POST", "/v1/tasks", {"workload": "agents/test", "task": {}}, user=user)
        assert (status, cause in problem["detail"]) == (403, True)
    assert await review.list_refusals() == [("mallory", "forbidden"), (agent, "forbidden")]
    for workload, task, cause in (
        ("agents", {}, "workload"),
        ("agents/test", {"expiresAfter": "8d"}, "limit of 7d"),
        ("agents/test", {"expiresAfter": "0s"}, "expiresAfter"),
        ("agents/test", {"params": {"a": "x" * 40000}}, "shorten the task"),
        ("agents/test", {"class": "read"}, "unknown field"),
    ):
        status, problem = await review.call_api("POST", "/v1/tasks", {"workload": workload, "task": task})
        assert (status, cause in problem["detail"]) == (400, True), problem
