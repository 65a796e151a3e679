"""Narrows a task's token for a sub-agent. The new token permits nothing that the request's own token does not."""

import time

import msgspec

from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State
from outgate.task import Task


def narrow_task_token(state: State, request: HttpAction) -> dict[str, object]:
    from outgate.containment import task_tokens

    if not request.token:
        raise ActionRefusedError(Reason.TASK_INVALID, "Send the token to narrow in the header Outgate-Task.")
    now = time.monotonic() + state.epoch
    task_tokens.verify_token(request.token, state.task_key, state.workload, now)
    try:
        token = task_tokens.narrow_token(
            request.token, state.task_key, msgspec.json.decode(request.body, type=Task), now
        )
    except (ValueError, RecursionError) as error:
        raise ActionRefusedError(
            Reason.MALFORMED, f"The body must be a narrower task, as JSON: {str(error)[:256]}."
        ) from None
    verified = task_tokens.verify_token(token, state.task_key, state.workload, now)
    return {"token": token, "id": verified.tasks[-1][0], "expires": verified.expires}
