"""Counts one model call from its response, and settles its reservation.

If the provider reports no final usage, the count is an estimate. Under a budget that is the whole reservation, because
a model can spend tokens on reasoning that no byte of the response shows. Otherwise it follows the bytes transferred.

Reference: Containment / A model call with no reported usage

A Chat Completions stream that does not ask for usage is made to, and that event is removed from the response. An error
status or a token count costs nothing. An estimate is marked `estimated`.

| Case | Under a budget | Without one |
|---|---|---|
| The agent disconnects | The response is read to its end | The call is cancelled, and estimated from its bytes |
| The response is truncated, or has no usage | The reservation is charged | Estimated from its bytes |
| The sidecar crashes | The reservation is charged | Not counted |
| A background response | Reserved until a poll returns its usage | Counted at that poll |
"""

from typing import NamedTuple

from msgspec.structs import replace

from outgate.model_usage import ModelCall, ModelUsage
from outgate.policy.decision import Decision
from outgate.spend.pricing import CallPricer
from outgate.spend.reports import ReportedUsage, TokenCounts
from outgate.spend.response_reader import UsageReader
from outgate_sidecar.gate.model_budgets import ModelBudgets, ModelReservation
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.session.session import Session
from outgate_sidecar.telemetry.metrics import Metrics

MAX_BACKGROUND_CALLS = 1024
"""Limit: Background model calls whose usage no poll has returned yet. Beyond it, the oldest is counted by estimate."""
_TEXT_BYTES_PER_TOKEN = 4
# Each event of a stream has an envelope, and a few tokens.
_STREAM_BYTES_PER_TOKEN = 32


class _OpenCall(NamedTuple):
    call: ModelCall
    rule_name: str
    pricer: CallPricer
    reservation: ModelReservation | None


class ModelMeters:
    """Creates a session's meters, and keeps each background call until a poll reports its usage."""

    def __init__(self, session: Session, budgets: ModelBudgets, metrics: Metrics, masks: SecretRegistry) -> None:
        self.budgets = budgets
        self._session, self._metrics, self._masks = session, metrics, masks
        self._background_calls: dict[str, _OpenCall] = {}

    def create_meter(self, decision: Decision, reservation: ModelReservation | None) -> ModelMeter:
        call, session = decision.model_call, self._session
        assert call is not None and decision.rule is not None
        pricer = CallPricer(session.policy.spec.prices, call, session.get_time())
        return ModelMeter(self, _OpenCall(call, decision.rule.name, pricer, reservation))

    def finish_call(
        self, open_call: _OpenCall, report: ReportedUsage, output_estimate: int, *, is_complete: bool
    ) -> ModelUsage | None:
        has_ended = report.is_final or report.has_stopped
        if not open_call.call.models:
            polled_call = self._background_calls.pop(report.response_id, None) if has_ended else None
            return polled_call and self._count_usage(polled_call, report, 0, is_complete=True)
        if open_call.call.is_background and report.response_id and not has_ended:
            self._background_calls[report.response_id] = open_call
            if len(self._background_calls) > MAX_BACKGROUND_CALLS:
                self._count_unpolled_call(next(iter(self._background_calls)))
            return None
        return self._count_usage(open_call, report, output_estimate, is_complete=is_complete)

    def close(self) -> None:
        for response_id in list(self._background_calls):
            self._count_unpolled_call(response_id)

    def _count_unpolled_call(self, response_id: str) -> None:
        self._count_usage(self._background_calls.pop(response_id), ReportedUsage(), 0, is_complete=False)

    def _count_usage(
        self, open_call: _OpenCall, report: ReportedUsage, output_estimate: int, *, is_complete: bool
    ) -> ModelUsage:
        call, reservation = open_call.call, open_call.reservation
        parts = report.get_counts(cache_is_extra=call.api != "openai")
        is_estimated = not (parts and (report.is_final or is_complete))
        if is_estimated:
            uses_bound = reservation is not None and call.max_output > 0 and not report.has_failed
            input_estimate = call.max_input if uses_bound else -(-call.body_bytes // _TEXT_BYTES_PER_TOKEN)
            reported = parts.pop() if parts else TokenCounts(input=input_estimate)
            output = call.max_output if uses_bound else min(output_estimate, call.max_output)
            parts.append(replace(reported, output=max(reported.output, output)))
        usage, listed_model = open_call.pricer.price_usage(parts, report.tier, estimated=is_estimated)
        if reservation:
            self.budgets.settle(reservation, usage)
        self._metrics.count_model_usage(open_call.rule_name, listed_model, usage)
        self._session.model_usage.add_usage(listed_model, usage, self._session.get_time())
        model, tier = (self._masks.mask(text.encode(errors="replace")).decode() for text in (usage.model, usage.tier))
        return replace(usage, model=model, tier=tier)


class ModelMeter:
    """Pass the response's text to `feed`, and call `finish` once."""

    __slots__ = ("_meters", "_open_call", "_reader", "feed")

    def __init__(self, meters: ModelMeters, open_call: _OpenCall) -> None:
        self._meters, self._open_call, self._reader = meters, open_call, UsageReader()
        self.feed = self._reader.feed

    def finish(self, *, is_billed: bool, is_complete: bool) -> ModelUsage | None:
        """Without `is_billed`, the call was not sent, or the provider rejected it."""
        if not is_billed:
            if reservation := self._open_call.reservation:
                self._meters.budgets.settle(reservation, ModelUsage())
            return None
        reader = self._reader
        report = reader.finish(is_complete=is_complete)
        output_estimate = reader.size_bytes // (_STREAM_BYTES_PER_TOKEN if reader.is_stream else _TEXT_BYTES_PER_TOKEN)
        return self._meters.finish_call(self._open_call, report, output_estimate, is_complete=is_complete)
