"""`task` and `stores`, over the state of local runs."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from outgate_cli.main import main
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer


async def invoke_outgate(*arguments, status=0, **options):
    invoke = CliRunner().invoke
    result = await asyncio.to_thread(invoke, main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result.output.strip()


async def test_a_token_from_before_the_first_run_is_narrowed_offline_and_its_writes_are_reviewed(tmp_path):
    state = ("--state", tmp_path / "review")
    (tmp_path / "task.yaml").write_text("summary: Keep notes\nbudget: {write: 2}\n")
    token = await invoke_outgate("task", "issue", "-f", tmp_path / "task.yaml", "--param", "ticket=91", *state)
    narrow = await invoke_outgate("task", "narrow", "--max-class", "read", input=token + "\n")
    async with UpstreamServer() as upstream:
        url = f"http://desk.test:{upstream.port}"
        rules = [
            {"name": "ticket", "hosts": [url], "paths": ["/tickets/{task.ticket}"]},
            {"name": "notes", "hosts": [url], "methods": ["POST"], "class": "write", "store": "notes"},
        ]
        async with start_sidecar(tmp_path, {"http": rules}) as proxy:
            requests = [(narrow, "GET", "/tickets/91"), (narrow, "POST", "/notes"), *[(token, "POST", "/notes")] * 3]
            responses = [
                await proxy.client.request(m, url + path, headers={"Outgate-Task": t}) for t, m, path in requests
            ]
    reasons = [response.headers.get("Outgate-Reason") for response in responses]
    assert reasons == [None, "outside-task", None, None, "budget-spent"]

    source = f"untrusted, from the response to GET {url}/tickets/91"
    for arguments in (("sessions", "show", proxy.sidecar.session.id), ("stores", "show", "notes")):
        assert source in " ".join((await invoke_outgate(*arguments, *state)).split())
    [listed] = json.loads(await invoke_outgate("stores", "list", "--json", *state))
    assert (listed["id"], listed["labels"], listed["unreviewed"]) == ("local/notes", ["untrusted"], 2)
    assert "write 9 is not among" in await invoke_outgate("stores", "review", "notes", "--through", 9, *state, status=1)
    assert (
        await invoke_outgate("stores", "review", "local/notes", "--through", 2, *state)
        == "local/notes  No unreviewed writes"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("task issue", "NAMESPACE/SERVICEACCOUNT"),
        ("task issue a/b --param ticket", "not NAME=VALUE"),
        ("task issue a/b --budget writes=1", 'did you mean "write"'),
        ("task issue a/b --expires-after soon", "expiresAfter"),
        ("task narrow --token x", "nothing is narrowed"),
        ("task narrow --token x --rule a", "not a token"),
        ("task narrow --rule a", "not a token"),
        ("stores show notes", "NAMESPACE/NAME"),
        ("stores review a/notes", "--through"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert (result.exit_code > 0, cause in result.output) == (True, True), result.output


async def test_end_and_revoke_each_stop_one_task(tmp_path):
    state = ("--state", tmp_path / "review")
    async with UpstreamServer() as upstream:
        url = f"http://desk.test:{upstream.port}"
        async with start_sidecar(tmp_path, {"http": [{"name": "read", "hosts": [url]}]}) as proxy:
            tasks = [json.loads(await invoke_outgate("task", "issue", "--json", *state)) for _ in range(3)]

            async def list_reasons():
                responses = [await proxy.client.get(url, headers={"Outgate-Task": task["token"]}) for task in tasks]
                return [response.headers.get("Outgate-Reason") for response in responses]

            assert await list_reasons() == [None] * 3
            for verb, task, status in (
                ("end", tasks[0], "ended"),
                ("revoke", tasks[1], "revoked"),
                ("end", tasks[1], "revoked"),
            ):
                output = await invoke_outgate("task", verb, task["id"], "-m", "Done.", *state)
                assert output.startswith(f"Task {task['id']} of ") and f" is {status}." in output
            assert await list_reasons() == ["task-expired", "revoked", None]
            assert "0123" in await invoke_outgate("task", "revoke", "0123", *state, status=1)
