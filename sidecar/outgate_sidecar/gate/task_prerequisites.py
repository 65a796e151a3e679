"""What the gate must exchange with other pods for an action: its task's state, its labels and its budgets.

Each `find_` method returns the next missing step, or None. The gate awaits the step and then decides again.
"""

from collections.abc import Awaitable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from msgspec.structs import replace

from outgate.action import Action
from outgate.containment.labelling import create_source, get_label_origins, get_response_containments
from outgate.containment.tasks import check_task_active, identify_task
from outgate.containment.vouched_values import Role, VouchEntry
from outgate.containment.written_values import record_write
from outgate.decide import decide
from outgate.event_builders import format_target
from outgate.model.base import Class, Effect
from outgate.policy.decision import BudgetCounter, Decision
from outgate.policy.rules import UNTRUSTED
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import NEW_TASK_STATE, State
from outgate.task import CONVERSATION_PREFIX
from outgate.trace import LabelSource
from outgate.wire.task_state import JOB_TASK_ID
from outgate_sidecar.credentials.grant import Caller
from outgate_sidecar.gate.action_context import ActionContext, ContextServices
from outgate_sidecar.gate.approval_waiter import GrantedApproval
from outgate_sidecar.links.shared_budgets import SharedBudgetClient
from outgate_sidecar.links.task_cache import TaskCache
from outgate_sidecar.masking.fields import mask_text_fields
from outgate_sidecar.session.shared_vouching import publish_entry

MAX_OPEN_ACTIONS_PER_TASK = 256
"""Limit: Open actions of one isolated task in a pod. Beyond it, the action is refused with `too-many`."""
# Longer than an approval can be valid.
_APPROVAL_CLAIM_SECONDS = 15 * 86400

type Step = Awaitable[object] | None


class _ApprovalCounter(BudgetCounter, frozen=True):
    """The single use of an approval that several pods may have."""

    def create_refusal(self) -> ActionRefusedError:
        return ActionRefusedError(
            Reason.APPROVAL_USED, "An identical request used this approval. This one was not sent."
        )


@dataclass(slots=True)
class TaskProgress:
    """The completed steps of one admission. `reserved_counters` are keyed by name, and have their remaining limits."""

    has_collected: bool = False
    has_checked_budgets: bool = False
    reserved_counters: dict[str, BudgetCounter] = field(default_factory=dict)


class TaskPrerequisites:
    def __init__(self, services: ContextServices, cache: TaskCache, budgets: SharedBudgetClient) -> None:
        self._budgets = budgets
        self._services, self._session, self._cache = services, services.session, cache
        cache.pins.append(self._list_active_tasks)
        services.session.response_history.vouched.listeners.append(self._share_with_job)
        cache.stop_listeners.append(self._stop_open_actions)

    def find_task_load(self, action: Action) -> Step:
        """The task's state must be current for every decision."""
        session = self._session
        try:
            task_id, expires = identify_task(session.state, action.token, session.get_time())
        except ActionRefusedError:
            return None  # `decide` refuses the token.
        if self._cache.is_current(task_id) or session.get_halt_decision():
            return None
        self._cache.propose_labels(task_id, expires, partial(self._predict_labels, action))
        return self._cache.load_task(task_id, expires)

    def _predict_labels(self, action: Action) -> dict[str, LabelSource]:
        """Return the labels that `action` adds if its task is unused, and nothing else can delay or refuse it."""
        decision = decide(self._session.policy, self._session.state, action, monotonic())
        if decision.effect is not Effect.ALLOW or decision.counters:
            return {}
        return self._get_origins(action, decision, decision.labels, {})

    def find_refresh(self, progress: TaskProgress, action: Action, decision: Decision) -> Step:
        """Fetch what could still change `decision`: the Job's state, or before a hold, other pods' entries."""
        needs_job = self._services.shared_state.in_job and (
            self._depends_on_restrictions(decision) or self._depends_on_missing_label(decision)
        )
        if needs_job and not self._cache.is_current(JOB_TASK_ID):
            return self._cache.load_task(JOB_TASK_ID)
        # A write is reported to its store before the charge, so one that its budget refuses must stop here.
        if (
            decision.counters
            and not progress.has_checked_budgets
            and self._session.policy.containment.by_rule[decision.rule].store
        ):
            return self._check_budgets(progress, action, decision)
        if decision.effect is Effect.ALLOW or progress.has_collected or not (decision.token_state or decision.counters):
            return None
        return self._prepare_hold(progress, action, decision)

    def _depends_on_restrictions(self, decision: Decision) -> bool:
        containments = get_response_containments(self._session.policy, decision)
        return not decision.isolated_task and any(rule.vouches or rule.guard for rule in containments)

    def _depends_on_missing_label(self, decision: Decision) -> bool:
        containment = self._session.policy.containment
        labels = (decision.token_state or self._session.state).labels
        return any(
            containment.get_flows(part.rule, part.class_ or Class.READ, labels)
            != containment.get_flows(part.rule, part.class_ or Class.READ, labels | containment.labels)
            for part in decision.part_decisions or (decision,)
        )

    async def _prepare_hold(self, progress: TaskProgress, action: Action, decision: Decision) -> None:
        """Nobody is asked about a value that another pod has vouched for, or an action whose budget is spent."""
        progress.has_collected = True
        if decision.token_state and decision.token_state.scope:
            await self._cache.run_barrier(decision.token_state.scope, {}, collects=True)
        await self._check_budgets(progress, action, decision)

    async def _check_budgets(self, progress: TaskProgress, action: Action, decision: Decision) -> None:
        progress.has_checked_budgets = True
        if counters := [counter for counter in decision.counters if counter.is_shared]:
            await self._budgets.charge_counters(counters, action.get_size_bytes(), "check")

    def find_reservation(
        self, progress: TaskProgress, action: Action, decision: Decision, granted: GrantedApproval | None
    ) -> Step:
        """Before the commit, other pods get the labels that the response will add, and shared budgets are charged."""
        if step := self._find_label_barrier(action, decision, decision.labels, self._session.state.labels):
            return step
        counters = [counter for counter in decision.counters if counter.is_shared]
        if granted and decision.isolated_task and not (decision.rule and decision.rule.deferred):
            expires_at = int(self._session.get_time()) + _APPROVAL_CLAIM_SECONDS
            counters.append(_ApprovalCounter(f"task/approval/{granted.approval}", 1, "", expires_at))
        counters = [counter for counter in counters if counter.name not in progress.reserved_counters]
        return self._reserve_counters(progress, action, counters) if counters else None

    def find_late_barrier(self, context: ActionContext) -> Step:
        """Other pods get what an open action has added since its commit: labels, written values and records' owners.

        The gate waits for this before the action is sent, and a front end before it delivers more of the response.
        """
        labels = context.get_late_labels()
        return (
            self._cache.find_restriction_barrier(_get_task_id(context))
            or self._cache.find_restriction_barrier(JOB_TASK_ID)
            or (
                self._find_label_barrier(context.action, context.decision, labels, context.state.labels)
                if labels
                else None
            )
        )

    def record_write(self, action: Action, decision: Decision) -> None:
        """Record the values that `action` writes. They follow a task that is not isolated too, as its labels do."""
        session, token_state = self._session, decision.token_state
        entries = record_write(
            session.policy, session.state, action, decision, in_job=self._services.shared_state.in_job
        )
        for entry in entries if token_state and not token_state.scope else ():
            publish_entry(session.task_entries, token_state.task_id if token_state else "", entry)

    def _share_with_job(self, entry: VouchEntry) -> None:
        if self._services.shared_state.in_job and entry.role is not Role.VOUCHED and not entry.scope:
            publish_entry(self._session.task_entries, JOB_TASK_ID, entry)

    def _find_label_barrier(
        self, action: Action, decision: Decision, labels: frozenset[str], session_labels: frozenset[str]
    ) -> Step:
        token_state = decision.token_state
        if token_state and token_state.token_tasks:
            # A pod with an inbound port is always untrusted, so no pod that serves a conversation lacks that label.
            known = {UNTRUSTED} & session_labels if action.token.startswith(CONVERSATION_PREFIX) else ()
            if step := self._find_barrier(token_state.task_id, action, decision, labels, known):
                return step
        if self._services.shared_state.in_job and not (token_state and token_state.scope):
            return self._find_barrier(JOB_TASK_ID, action, decision, labels, session_labels)
        return None

    def _find_barrier(
        self, task_id: str, action: Action, decision: Decision, labels: frozenset[str], known: Collection[str]
    ) -> Step:
        session = self._session
        store = session.policy.containment.by_rule[decision.rule].store
        origins: dict[str, LabelSource] = {}
        if store and not decision.preliminary:
            origins = self._services.shared_state.get_store_labels(store)
        missing = labels.union(origins).difference(self._cache.get_settled_labels(task_id), known)
        return (
            self._cache.run_barrier(task_id, self._get_origins(action, decision, missing, origins)) if missing else None
        )

    def _get_origins(
        self, action: Action, decision: Decision, labels: Collection[str], store_origins: Mapping[str, LabelSource]
    ) -> dict[str, LabelSource]:
        session = self._session
        source = create_source(session.policy, decision, format_target(action), session.get_time())
        source.labels |= {label for label in labels if label not in store_origins}
        origins = {**store_origins, **get_label_origins(source, session.id)}
        return {label: mask_text_fields(origins[label], self._services.masks) for label in labels}

    async def _reserve_counters(self, progress: TaskProgress, action: Action, counters: list[BudgetCounter]) -> None:
        reserved = await self._budgets.charge_counters(counters, action.get_size_bytes(), "reserve")
        progress.reserved_counters |= {counter.name: counter for counter in reserved}

    def check_open_action_limit(self, decision: Decision) -> None:
        open_actions, task_id = self._services.open_actions, decision.isolated_task
        if (
            task_id
            and len(open_actions) >= MAX_OPEN_ACTIONS_PER_TASK
            and sum(_get_task_id(context) == task_id for context in open_actions) >= MAX_OPEN_ACTIONS_PER_TASK
        ):
            raise ActionRefusedError(Reason.TOO_MANY, f"The task has {MAX_OPEN_ACTIONS_PER_TASK} open actions already.")

    def get_caller(self, decision: Decision) -> Caller:
        state = decision.token_state or self._session.state
        return Caller(state.task.principal, self._session.task_handles.get_caller_token(state.task_id))

    def _list_active_tasks(self) -> set[str]:
        open_actions = self._services.open_actions
        task_ids = {_get_task_id(context) for context in open_actions}
        if self._services.shared_state.in_job and any(context.containment.vouches for context in open_actions):
            task_ids.add(JOB_TASK_ID)
        return task_ids

    def _stop_open_actions(self, task_id: str) -> None:
        for context in [context for context in self._services.open_actions if _get_task_id(context) == task_id]:
            try:
                check_task_active(self._session.state.isolated[task_id])
            except ActionRefusedError as refusal:
                context.stop(refusal)


def remove_shared_counters(decision: Decision) -> Decision:
    """Return `decision` with only the counters that the session's own state keeps."""
    return replace(decision, counters=tuple(counter for counter in decision.counters if not counter.is_shared))


def restore_committed_labels(state: State, context: ActionContext) -> State:
    """Return `state` with the labels that the action of `context` had at its commit."""
    task_id = _get_task_id(context)
    return replace(
        state,
        labels=(context.decision.token_state or context.state).labels,
        task_labels=frozenset(),
        isolated={task_id: replace(state.isolated.get(task_id, NEW_TASK_STATE), origins={})},
    )


def _get_task_id(context: ActionContext) -> str:
    return context.decision.token_state.task_id if context.decision.token_state else ""
