"""The path of every action: decide, hold, fetch the credential, decide again, commit.

`ActionContext` continues from the commit to the outcome.
"""

from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from msgspec.structs import replace

from outgate import event_builders
from outgate.action import Action
from outgate.containment.owners import record_statement_owners
from outgate.decide import decide
from outgate.model.base import Class, Effect
from outgate.model_usage import ModelUsage
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State
from outgate_sidecar.credentials.grant import Grant, GrantProvider
from outgate_sidecar.event_loop import log_error
from outgate_sidecar.gate.action_context import ActionContext, ContextServices, OutcomeFault, convert_to_refusal
from outgate_sidecar.gate.approval_refusals import add_stop_comment
from outgate_sidecar.gate.approval_waiter import ApprovalWaiter, GrantedApproval
from outgate_sidecar.gate.client import ActionClient
from outgate_sidecar.gate.model_budgets import ModelReservation
from outgate_sidecar.gate.task_prerequisites import (
    TaskPrerequisites,
    TaskProgress,
    remove_shared_counters,
    restore_committed_labels,
)
from outgate_sidecar.gate.worker_decisions import WorkerDecision, decide_in_worker, needs_worker
from outgate_sidecar.links.review import ReviewLink
from outgate_sidecar.masking.fields import mask_text_fields

MAX_OPEN_ACTIONS = 2048
"""Limit: Open actions in one session. Beyond it, the action is refused with `too-many`."""


@dataclass(slots=True)
class _Admission:
    """An uncommitted action, and the prerequisites obtained for it so far."""

    action: Action
    client: ActionClient
    parent: ActionContext | None
    rule: Rule | None = None
    granted_approval: GrantedApproval | None = None
    fetched_grant: tuple[Rule, Grant] | None = None
    store_subscription: object = None
    model_reservation: tuple[Policy, ModelReservation] | None = None
    task_progress: TaskProgress = field(default_factory=TaskProgress)
    worker_decision: WorkerDecision | None = None

    def take_worker_decision(self, policy: Policy, state: State) -> Decision | None:
        worker_decision, self.worker_decision = self.worker_decision, None
        return worker_decision.confirm(policy, state, self.action) if worker_decision else None


class Gate:
    def __init__(
        self,
        services: ContextServices,
        review: ReviewLink,
        approval_waiter: ApprovalWaiter,
        credentials: GrantProvider,
        tasks: TaskPrerequisites,
    ) -> None:
        self.session = session = services.session
        self.metrics = services.metrics
        self.open_actions = services.open_actions
        self._services = services
        self._shared_state = services.shared_state
        self._review = review
        self._approval_waiter = approval_waiter
        self._credentials = credentials
        self._tasks = tasks
        self._evaluated_with = (session.policy, (session.state.labels, session.state.task_revision))
        session.watchers.append(self.reevaluate_open_actions)

    async def admit(self, action: Action, client: ActionClient, parent: ActionContext | None = None) -> ActionContext:
        """Return once the intent is recorded and the action may be sent. Otherwise record and raise a refusal.

        Pass `parent` for an action inside an open connection, such as a file in an sftp session. It is decided and
        recorded like any other, and ends no later than its parent.
        """
        admission = _Admission(action, client, parent)
        try:
            # Every wait is followed by a new decision, and nothing waits between the last decision and the commit.
            context = None
            while context is None:
                context = await self._try_commit(admission)
        except Exception as error:
            refusal = convert_to_refusal(error)
            if admission.rule and refusal.rule is None:
                refusal.rule = admission.rule.name
            self.record_refusal(action.protocol, str(action.destination), refusal, action)
            raise refusal from None
        finally:
            self._release_reservation(admission)
        await self._confirm_commit(context, client.approval)
        return context

    async def _try_commit(self, admission: _Admission) -> ActionContext | None:
        """Decide, then either commit, or wait for the first missing prerequisite and return None."""
        session, action, client = self.session, admission.action, admission.client
        tasks, progress = self._tasks, admission.task_progress
        if action.token and (step := tasks.find_task_load(action)):
            admission.worker_decision = None
            await step
            return None
        state = client.origin.apply_to_state(session.state) if client.origin else session.state
        if not needs_worker(action):
            decision = decide(session.policy, state, action, monotonic())
        elif confirmed := admission.take_worker_decision(session.policy, state):
            decision = confirmed
        else:
            admission.worker_decision = await decide_in_worker(session.policy, state, action)
            return None
        admission.rule = rule = decision.rule
        needs_approval = decision.effect is not Effect.ALLOW or client.approval
        grant = None
        if decision.reason is Reason.BODY_NEEDED:
            await client.read_more_body()
        elif decision.effect is Effect.DENY:
            raise await add_stop_comment(session, decision.to_error())
        elif session.silent_links:
            await session.changed.wait_until(lambda: not session.silent_links or session.get_halt_decision())
        elif step := tasks.find_refresh(progress, action, decision):
            await step
        elif needs_approval and not self._approval_waiter.covers_decision(admission.granted_approval, decision):
            admission.granted_approval = await self._approval_waiter.hold_action(action, decision, client)
        elif rule and rule.credential and (grant := self._get_grant(admission, rule)) is None:
            admission.fetched_grant = rule, await self._credentials.fetch(rule, tasks.get_caller(decision))
        elif (
            _needs_durable_intent(decision, approved=admission.granted_approval is not None) and not self._review.is_up
        ):
            await self._review.wait_until_up()
        elif admission.store_subscription != (store_subscription := self._shared_state.get_subscription_key(decision)):
            if self._shared_state.needs_write_text(action, decision):
                await client.read_more_body()
                return None
            admission.store_subscription = store_subscription
            await self._shared_state.subscribe_to_store(action, decision)
        elif decision.model_counters and not self._has_reservation(admission):
            await self._reserve_model_call(admission, decision)
        elif step := tasks.find_reservation(progress, action, decision, admission.granted_approval):
            await step
        else:
            return self._commit(admission, decision, grant)
        return None

    def _has_reservation(self, admission: _Admission) -> bool:
        return admission.model_reservation is not None and admission.model_reservation[0] is self.session.policy

    async def _reserve_model_call(self, admission: _Admission, decision: Decision) -> None:
        self._release_reservation(admission)
        policy = self.session.policy
        request_extension = partial(
            self._approval_waiter.request_extension, admission.action, decision, admission.client
        )
        if reservation := await self._services.model_meters.budgets.reserve(decision, request_extension):
            admission.model_reservation = policy, reservation

    def _release_reservation(self, admission: _Admission) -> None:
        if admission.model_reservation:
            self._services.model_meters.budgets.settle(admission.model_reservation[1], ModelUsage())
            admission.model_reservation = None

    def _get_grant(self, admission: _Admission, rule: Rule) -> Grant | None:
        fetched = admission.fetched_grant
        return fetched[1] if fetched and fetched[0] is rule else self._credentials.get_cached(rule)

    def _commit(self, admission: _Admission, decision: Decision, grant: Grant | None) -> ActionContext:
        """Write the intent record, which also charges the budgets and consumes the approval."""
        session, action, parent = self.session, admission.action, admission.parent
        if parent is not None:
            parent.check_open()
        session.check_record_capacity()
        self._tasks.check_open_action_limit(decision)
        shared_byte_counters = []
        if admission.task_progress.reserved_counters:
            shared_byte_counters = [
                counter for counter in decision.counters if counter.is_shared and counter.counts_bytes
            ]
            decision = remove_shared_counters(decision)
        if len(self.open_actions) >= MAX_OPEN_ACTIONS:
            raise ActionRefusedError(Reason.TOO_MANY, f"{MAX_OPEN_ACTIONS} actions are open already.")
        approval = (
            session.state.get_approval(admission.granted_approval.approval) if admission.granted_approval else None
        )
        trace = (
            self._shared_state.create_trace(action, decision) if approval or decision.class_ is not Class.READ else None
        )
        intent = event_builders.build_intent_event(
            action, decision, session.generation, approval, trace, session.response_history
        )
        intent = mask_text_fields(intent, self._services.masks)
        self._tasks.record_write(action, decision)
        if session.policy.containment.has_owners:
            record_statement_owners(session.state, action, decision)
        seq = session.record_event(intent)
        reservation = None
        if decision.model_counters and admission.model_reservation:
            (_, reservation), admission.model_reservation = admission.model_reservation, None
        return ActionContext(
            self._services,
            admission.client,
            action,
            decision,
            intent=intent,
            seq=seq,
            grant=grant,
            parent=parent,
            find_barrier=self._tasks.find_late_barrier if decision.token_state or self._shared_state.in_job else None,
            shared_byte_counters=shared_byte_counters,
            model_reservation=reservation,
        )

    async def _confirm_commit(self, context: ActionContext, deferred_approval: str | None) -> None:
        """Wait until review has stored the intent, if that is required. A failure here is recorded as the outcome."""
        action, decision = context.action, context.decision
        try:
            if context.containment.store:
                self._shared_state.begin_store_access(context.seq, context.containment.store, action, decision)
            self.metrics.count_allowed(action.protocol, decision)
            if _needs_durable_intent(decision, approved=context.approved):
                await self._review.wait_until_stored(context.seq)
            if decision.counters:
                await self._shared_state.confirm_charges(decision)
            if decision.class_ is not Class.READ:
                await context.share_state()
            if deferred_approval:
                context.check_open()
                await self._approval_waiter.claim_draft(deferred_approval, context.seq)
        except BaseException as error:
            context.close(OutcomeFault.NOT_SENT)
            raise (convert_to_refusal(error) if isinstance(error, Exception) else error) from None
        context.check_open()

    def record_refusal(
        self, protocol: str, target: str, refusal: ActionRefusedError, action: Action | None = None
    ) -> None:
        """Record a refusal. A front end calls this for input from which it cannot build an action."""
        self.metrics.count_refused(protocol, refusal)
        try:
            event = event_builders.build_refused_event(target, refusal, action, self.session.response_history)
        except Exception as error:  # The input that crashed `decide` can crash the description of the action too.
            log_error("cannot describe a refused action", error)
            event = event_builders.build_refused_event(target, refusal, None)
        self.session.refusals.record(mask_text_fields(event, self._services.masks))

    def abort_credentialed_actions(self, refusal: ActionRefusedError) -> None:
        for context in [context for context in self.open_actions if context.grant is not None]:
            context.stop(refusal)

    def reevaluate_open_actions(self) -> None:
        """Stop each open action that the current policy and state would not let start."""
        session = self.session
        policy, labels = session.policy, (session.state.labels, session.state.task_revision)
        (previous_policy, previous_labels), self._evaluated_with = self._evaluated_with, (policy, labels)
        affects_all = policy is not previous_policy or session.get_halt_decision()
        if not affects_all and labels == previous_labels:
            return
        for context in [context for context in self.open_actions if affects_all or context.is_sending]:
            try:
                decision = self._check_still_permitted(context)
                if (
                    context in self.open_actions
                    and context.is_sending
                    and context.containment.store
                    and labels != previous_labels
                ):
                    self._shared_state.update_store_write(context.seq, context.action, decision)
            except Exception as error:
                context.stop(convert_to_refusal(error))

    def _check_still_permitted(self, context: ActionContext) -> Decision:
        session = self.session
        # An open action has been charged. Labels gained since it finished sending cannot have influenced it.
        state = session.state if context.is_sending else restore_committed_labels(session.state, context)
        state = replace(state, spent={}, others_spent={})
        decision = decide(session.policy, state, context.action, monotonic())
        if decision.effect is Effect.DENY:
            raise decision.to_error()
        lacks_approval = decision.effect is not Effect.ALLOW and not context.approved
        if lacks_approval or _get_credential(decision) != _get_credential(context.decision):
            raise ActionRefusedError(
                Reason.POLICY_CHANGED, f"This open action is no longer permitted. {decision.detail}"
            )
        return decision


def _needs_durable_intent(decision: Decision, *, approved: bool) -> bool:
    return approved or decision.class_ is not Class.READ


def _get_credential(decision: Decision) -> object:
    return decision.rule and decision.rule.credential
