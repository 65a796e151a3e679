"""Prometheus metrics. Every label value comes from the policy or from a fixed list, never from the agent.

Counts are kept in plain dictionaries and turned into metrics when scraped, which keeps locks off each request.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from outgate.events import ApprovalStatus, Loaded
from outgate.model.base import Effect
from outgate.model.prices import MICRODOLLARS_PER_DOLLAR
from outgate.model_usage import ModelUsage
from outgate.policy.decision import Decision
from outgate.reasons import ActionRefusedError
from outgate.wire.policies import SHORT_HASH_LENGTH

if TYPE_CHECKING:
    from prometheus_client import Metric

_Counts = defaultdict[tuple[str, ...], float]
_LATENCY_BOUNDS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
# Help texts by name. The component that owns a value supplies it through `Metrics.add_gauge`.
GAUGES = {
    "pending_approvals": "Held actions that nobody has answered.",
    "untrusted": "1 once the session has the label `untrusted`.",
    "sensitive": "1 once the session has the label `sensitive`.",
    "budget_used_ratio": "The share spent of the policy's fullest budget; 0 with no budget.",
    "model_budget_used_ratio": "The share spent of the fullest budget of tokens or cost, at the latest model call.",
    "halted": "1 while a lock, a revocation or a lapsed lease denies everything.",
    "policy_generation": "The generation of the policy in force.",
    "policy_lease_seconds": "Time left on the policy's lease.",
    "review_up": "1 while review can be reached.",
    "unstored_records": "Records that review does not have yet.",
    "unlogged_decisions": "Lines of the decision log that stdout or the OTLP collector did not take.",
    "open_actions": "Actions that have been sent and are not over.",
    "open_connections": "The agent's connections.",
    "ssh_connections": "The agent's SSH connections. The SSH metrics appear once SSH is in use.",
    "ssh_channels": "SSH channels, open or held.",
    "ssh_upstream_connections": "Connections to SSH servers, busy or idle.",
}


class Metrics:
    def __init__(self, policy: str) -> None:
        self.get_loaded: Callable[[], Loaded | None] = lambda: None
        self._policy = policy
        self._decisions: _Counts = defaultdict(int)
        self._sent: _Counts = defaultdict(int)
        self._received: _Counts = defaultdict(int)
        self._faults: _Counts = defaultdict(int)
        self._approvals: _Counts = defaultdict(int)
        self._masked: _Counts = defaultdict(int)
        self._model_tokens: _Counts = defaultdict(int)
        self._model_cost: _Counts = defaultdict(int)
        self._model_calls: _Counts = defaultdict(int)
        self._latencies = [0] * (len(_LATENCY_BOUNDS) + 1)
        self._latency_sum = 0.0
        self._gauges: list[tuple[str, str, Callable[[], float]]] = []

    def count_allowed(self, protocol: str, decision: Decision) -> None:
        rule = decision.rule.name if decision.rule else ""
        self._decisions[protocol, rule, decision.class_ or "", decision.effect, decision.reason] += 1

    def count_refused(self, protocol: str, refusal: ActionRefusedError) -> None:
        effect = Effect.APPROVE if refusal.reason.status in (202, 428) else Effect.DENY
        self._decisions[protocol, refusal.rule or "", "", effect, refusal.reason] += 1

    def count_outcome(self, decision: Decision, sent_bytes: int, received_bytes: int, fault: str | None) -> None:
        key = (decision.rule.name if decision.rule else "",)
        self._sent[key] += sent_bytes
        self._received[key] += received_bytes
        if fault:
            self._faults[*key, fault] += 1

    def count_model_usage(self, rule: str, model: str, usage: ModelUsage) -> None:
        """`model` must be a name from the prices, or `other`."""
        for kind in ("input", "output", "cached", "cache_write", "reasoning"):
            self._model_tokens[rule, model, kind] += getattr(usage, kind)
        self._model_cost[rule, model] += (usage.microdollars or 0) / MICRODOLLARS_PER_DOLLAR
        self._model_calls[rule, model, "estimated" if usage.estimated else "reported"] += 1

    def observe_latency(self, seconds: float) -> None:
        self._latencies[bisect_left(_LATENCY_BOUNDS, seconds)] += 1
        self._latency_sum += seconds

    def count_approval(self, status: ApprovalStatus) -> None:
        self._approvals[(status,)] += 1

    def count_masked(self, credential: str) -> None:
        self._masked[(credential,)] += 1

    def add_gauge(self, name: str, get_value: Callable[[], float]) -> None:
        self._gauges.append((name, GAUGES[name], get_value))

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        for name, help_text, labels, counts in (
            (
                "decisions",
                "Actions decided. One that got 428 counts again when it is sent.",
                ("protocol", "rule", "class", "effect", "reason"),
                self._decisions,
            ),
            ("sent_bytes", "Body bytes sent upstream by finished actions.", ("rule",), self._sent),
            ("received_bytes", "Body bytes received by finished actions.", ("rule",), self._received),
            ("faults", "Permitted actions that did not finish.", ("rule", "fault"), self._faults),
            ("approvals", "Approvals asked for (pending), and their answers.", ("status",), self._approvals),
            ("masked_secrets", "Times that a secret was found and masked.", ("credential",), self._masked),
            (
                "model_tokens",
                "Tokens of model calls. `input` includes `cached` and `cache_write`; `output` includes `reasoning`.",
                ("rule", "model", "kind"),
                self._model_tokens,
            ),
            (
                "model_cost_dollars",
                "Cost of model calls. A model with no price is `other`, and adds nothing.",
                ("rule", "model"),
                self._model_cost,
            ),
            (
                "model_calls",
                "Model calls, by whether their usage was `reported` or `estimated`.",
                ("rule", "model", "usage"),
                self._model_calls,
            ),
        ):
            counter = CounterMetricFamily(f"outgate_{name}", help_text, labels=("policy", *labels))
            for values, count in counts.items():
                counter.add_metric([self._policy, *map(str, values)], count)
            yield counter
        help_text = "From a request's arrival until it may be sent, for those that no person was asked about."
        histogram = HistogramMetricFamily("outgate_added_latency_seconds", help_text, labels=("policy",))
        buckets = zip([*map(str, _LATENCY_BOUNDS), "+Inf"], accumulate(self._latencies), strict=True)
        histogram.add_metric([self._policy], list(buckets), self._latency_sum)
        yield histogram
        help_text = "1 for the version in force. `outgate audit policy HASH` prints it."
        version = GaugeMetricFamily(
            "outgate_policy_version", help_text, labels=("policy", "generation", "hash", "mode")
        )
        if loaded := self.get_loaded():
            mode = "locked" if loaded.locked else loaded.mode
            version.add_metric([self._policy, str(loaded.generation), loaded.sha256[:SHORT_HASH_LENGTH], mode], 1)
        yield version
        for name, help_text, get_value in self._gauges:
            gauge = GaugeMetricFamily(f"outgate_{name}", help_text, labels=("policy",))
            gauge.add_metric([self._policy], get_value())
            yield gauge
