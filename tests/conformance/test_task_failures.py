"""When one task of a connection or tool call fails, its siblings are cancelled and the sidecar keeps serving."""

import asyncio

import pytest

from tests.conformance.test_promises import find_secret_fragments, raise_bug

TUNNEL = "outgate_sidecar.tcp.TcpTunnel"
COMMAND_OUTPUT = "outgate_sidecar.internal.tools.ssh_exec._CommandOutput"
TASK_PREFIXES = ("TcpTunnel.", "SshFrontend.serve", "_CommandOutput.", "call_tool")


async def raise_bug_in_task(*_arguments, **_options):
    raise_bug()


def list_connection_tasks() -> list[str]:
    names = (task.get_coro().__qualname__ for task in asyncio.all_tasks())
    return [name for name in names if name.startswith(TASK_PREFIXES)]


@pytest.mark.parametrize(
    ("driver", "failing_coroutine"),
    [
        ("tcp", f"{TUNNEL}._copy_to_upstream"),
        ("tcp", f"{TUNNEL}._copy_to_agent"),
        ("ssh_exec", "asyncssh.run_server"),
        ("ssh_exec", f"{COMMAND_OUTPUT}._read_stream"),
    ],
    indirect=["driver"],
)
async def test_task_failure_is_logged_and_cancels_its_siblings(
    driver, deployment, monkeypatch, caplog, failing_coroutine
):
    await deployment.start()
    driver.keep_open = True
    with monkeypatch.context() as patch:
        patch.setattr(failing_coroutine, raise_bug_in_task)
        await asyncio.wait_for(driver.perform_action(), 20)

    faults = await deployment.get_faults()
    assert faults == {"internal"} if driver.section == "tcp" else b'"reason":"internal"' in driver.agent_data
    assert list_connection_tasks() == []
    assert "an action failed: RuntimeError" in caplog.text
    assert find_secret_fragments(driver.agent_data, caplog.text) == []

    driver.keep_open = False
    await driver.perform_action("second")
    assert driver.response in driver.agent_data
