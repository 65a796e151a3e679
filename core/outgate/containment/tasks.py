"""The state of a session under a task's token or a conversation, and the restrictions of its tasks."""

from collections.abc import Iterator

from msgspec.structs import replace

from outgate.containment.budgets import create_budget_counters
from outgate.model.base import Class
from outgate.model.spec import Spec
from outgate.policy.decision import BudgetCounter, Decision
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import NEW_TASK_STATE, State, TaskState
from outgate.task import CONVERSATION_PREFIX, Task

MISSING_TASK_DETAIL = (
    "Each action needs a task: a handle or token as outgate.task in the header baggage, or in the header Outgate-Task."
)


def identify_task(state: State, token: str, now: float) -> tuple[str, float]:
    """Return the id of the task that `token` names, and its expiry time or 0. Raise `ActionRefusedError` if invalid."""
    if token.startswith(CONVERSATION_PREFIX):
        return token.removeprefix(CONVERSATION_PREFIX), 0.0

    from outgate.containment.task_tokens import verify_token

    verified_token = verify_token(token, state.task_key, state.workload, now)
    return verified_token.id, verified_token.root_expires


def apply_task_token(spec: Spec, state: State, token: str, now: float) -> State:
    """Return `state` under `token`, which may be empty. Raise `ActionRefusedError` if its task cannot act."""
    if not token:
        return replace(state, labels=state.labels | state.task_labels)
    if token.startswith(CONVERSATION_PREFIX):
        task_id = token.removeprefix(CONVERSATION_PREFIX)
        task_state = check_task_active(state.isolated.get(task_id, NEW_TASK_STATE))
        if task_state.conversation is None:
            raise ActionRefusedError(Reason.TASK_INVALID, "The conversation of this action is unknown.")
        token_tasks: tuple[tuple[str, Task], ...] = ((task_id, task_state.conversation),)
        expires = task_state.expires
    else:
        from outgate.containment.task_tokens import verify_token

        verified_token = verify_token(token, state.task_key, state.workload, now)
        task_id, token_tasks, expires = verified_token.id, verified_token.tasks, verified_token.root_expires
        task_state = check_task_active(state.isolated.get(task_id, NEW_TASK_STATE))
    isolated = spec.session.isolation == "perTask"
    return replace(
        state,
        task=_merge_tasks(state.task, token_tasks[0][1]),
        labels=state.labels.union(task_state.origins if isolated else state.task_labels),
        origins=state.origins | task_state.origins if task_state.origins else state.origins,
        scope=task_id if isolated else "",
        token_tasks=token_tasks,
        token_expires=expires,
    )


def check_task_active(task_state: TaskState) -> TaskState:
    """Return `task_state`. Raise `ActionRefusedError` if the task was ended or revoked."""
    if task_state.status == "revoked":
        raise ActionRefusedError(Reason.REVOKED, "This task was revoked. It can take no further action.")
    if task_state.status == "ended":
        raise ActionRefusedError(Reason.TASK_EXPIRED, "This task has ended.")
    return task_state


def _merge_tasks(pod_task: Task, token_task: Task) -> Task:
    for name in pod_task.params.keys() & token_task.params.keys():
        if str(pod_task.params[name]) != str(token_task.params[name]):
            raise ActionRefusedError(
                Reason.TASK_INVALID, f'The token and the pod\'s task differ on the parameter "{name}".'
            )
    return replace(
        pod_task,
        summary=f"{pod_task.summary}\n{token_task.summary}"
        if pod_task.summary and token_task.summary
        else pod_task.summary or token_task.summary,
        principal=token_task.principal or pod_task.principal,
        params=pod_task.params | token_task.params,
    )


def is_handshake(policy: Policy, decision: Decision) -> bool:
    """Whether the action is a handshake or listing, which a client sends for all of its users.

    Other preliminary HTTP actions, such as git's advertisement of refs, name a resource that a task chose.
    """
    rule = decision.rule
    return decision.preliminary and bool(rule and (policy.containment.by_rule[rule].mcp or rule.field[0] != "http"))


def is_taskless(policy: Policy, decision: Decision) -> bool:
    """Whether every part of a permitted action is expected to have no task."""
    names = policy.spec.session.taskless_rules
    return all(
        is_handshake(policy, part_decision) or (part_decision.rule and part_decision.rule.matches_any_name(names))
        for part_decision in decision.part_decisions or (decision,)
    )


def create_task_counters(
    state: State, rule: Rule | None, class_: Class, *, preliminary: bool
) -> Iterator[BudgetCounter]:
    """Yield the budget counters of each task. Raise `ActionRefusedError` if a task excludes the action."""
    for task_id, task in (("", state.task), *state.token_tasks):
        _check_task_scope(task, rule, class_, preliminary)
        if task.budget is not None:
            expires_at = int(state.token_expires) + 1 if task_id else 0
            for counter in create_budget_counters(task.budget, class_, f"task/{task_id}/", "the task's", expires_at):
                yield replace(counter, is_shared=bool(task_id))


def _check_task_scope(task: Task, rule: Rule | None, class_: Class, preliminary: bool) -> None:
    if task.max_class is not None and class_.rank > task.max_class.rank:
        raise ActionRefusedError(
            Reason.OUTSIDE_TASK, f"The task permits up to class {task.max_class}, and this is {class_}."
        )
    if task.rules is not None and not preliminary and not (rule and rule.matches_any_name(task.rules)):
        raise ActionRefusedError(
            Reason.OUTSIDE_TASK, f"The task permits only the rules {', '.join(task.rules) or '(none)'}."
        )
