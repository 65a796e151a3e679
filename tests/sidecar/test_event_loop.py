import asyncio

import pytest

from outgate_sidecar.event_loop import _handle_loop_exception


@pytest.mark.parametrize(
    ("error", "messages"),
    [(ConnectionResetError, []), (ConnectionResetError(), []), (ValueError("secret"), ["failed: ValueError"])],
)
async def test_loop_logs_bugs_without_their_text_and_ignores_connection_errors(error, messages, caplog):
    _handle_loop_exception(asyncio.get_running_loop(), {"message": "failed", "exception": error})
    assert caplog.messages == messages
