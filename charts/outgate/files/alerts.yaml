# A plain Prometheus rule file. docs/runbook.md has an entry for each alert.
#
# A counter's series is created by its first event, which increase() does not count. Where one event matters,
# the rule also matches a new series: `x unless last_over_time(x[1h] offset 10m)`.
groups:
  - name: outgate-platform
    rules:
      - alert: OutgateOperatorDown
        expr: absent(up{job="outgate-operator"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No operator replica is up. New agent pods are refused, and running ones stop when their lease ends.
          runbook_url: docs/runbook.md#outgateoperatordown
      - alert: OutgateOperatorStale
        expr: time() - outgate_operator_policies_confirmed_timestamp_seconds > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot read policies from the API server."
          runbook_url: docs/runbook.md#outgateoperatorstale
      - alert: OutgateAdmissionSlow
        expr: histogram_quantile(0.99, sum by (le, webhook) (rate(outgate_operator_admission_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The webhook {{ $labels.webhook }} is slow. At 10 s the API server refuses the request.
          runbook_url: docs/runbook.md#outgateadmissionslow
      - alert: OutgateCertificateExpiring
        expr: >-
          outgate_operator_certificate_expiry_timestamp_seconds - time() < 3 * 86400
          and changes(outgate_operator_certificate_expiry_timestamp_seconds[2d]) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The certificate "{{ $labels.of }}" ends within three days, and is not being renewed.
          runbook_url: docs/runbook.md#outgatecertificateexpiring
      - alert: OutgateNodeAgentDown
        expr: up{job="outgate-node"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} is down, so no new agent starts on its node."
          runbook_url: docs/runbook.md#outgatenodeagentdown
      - alert: OutgateCaptureStuck
        expr: outgate_node_waiting_pods > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Agent pods wait for {{ $labels.pod }} to load their rules.
          runbook_url: docs/runbook.md#outgatecapturestuck
      - alert: OutgateReviewDown
        expr: absent(up{job="outgate-review"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No review replica is up. Agents can only read, and only until their lease ends.
          runbook_url: docs/runbook.md#outgatereviewdown
      - alert: OutgateReviewUnreachable
        expr: count by (namespace) (outgate_review_up == 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Sidecars in {{ $labels.namespace }} cannot reach review, or review cannot reach its database.
          runbook_url: docs/runbook.md#outgatereviewunreachable
      - alert: OutgateLeaseRunningDown
        # The remaining time of a lease that is not renewed has a slope of -1.
        expr: count by (namespace) (abs(deriv(outgate_policy_lease_seconds[2m]) + 1) < 0.2 and outgate_policy_lease_seconds > 0)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Sidecars in {{ $labels.namespace }} hear no operator. A lock or an edit would not reach them.
          runbook_url: docs/runbook.md#outgateleaserunningdown
      - alert: OutgateLeaseLapsed
        expr: count by (namespace) (outgate_policy_lease_seconds <= 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Agents in {{ $labels.namespace }} are denied everything, because their policy lease has ended.
          runbook_url: docs/runbook.md#outgateleaselapsed
      - alert: OutgatePolicyLagging
        expr: >-
          max by (namespace, policy) (outgate_policy_generation)
          > min by (namespace, policy) (outgate_policy_generation and outgate_halted == 0)
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: Some pods of {{ $labels.namespace }}/{{ $labels.policy }} still enforce an older generation.
          runbook_url: docs/runbook.md#outgatepolicylagging
      - alert: OutgateAuditBacklog
        expr: outgate_unstored_records > 1000 and deriv(outgate_unstored_records[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Records are piling up in {{ $labels.namespace }}/{{ $labels.pod }}. Deleting the pod would lose them.
          runbook_url: docs/runbook.md#outgateauditbacklog
      - alert: OutgateStorageLow
        expr: min(outgate_review_storage_free_ratio) < 0.3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Review's storage is over 70% full. From 80%, the sessions that hold the most are stopped.
          runbook_url: docs/runbook.md#outgatestoragelow
      - alert: OutgateStoppedForStorage
        expr: >-
          count by (agent_namespace) (
            increase(outgate_review_storage_stops_total[10m]) > 0
            or outgate_review_storage_stops_total unless last_over_time(outgate_review_storage_stops_total[1h] offset 10m))
        labels: {severity: critical}
        annotations:
          summary: Review's storage is nearly full, so an agent in {{ $labels.agent_namespace }} is denied everything.
          runbook_url: docs/runbook.md#outgatestoppedforstorage
      - alert: OutgateCannotRecord
        expr: >-
          count by (namespace, pod) (
            increase(outgate_decisions_total{reason="cannot-record"}[10m]) > 0
            or outgate_decisions_total{reason="cannot-record"} unless last_over_time(outgate_decisions_total[1h] offset 10m))
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} refuses actions because it cannot record them."
          runbook_url: docs/runbook.md#outgatecannotrecord
      - alert: OutgateVaultSealed
        expr: count(outgate_vault_sealed == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Vault is sealed. Every action that needs a credential is refused.
          runbook_url: docs/runbook.md#outgatevaultsealed
      - alert: OutgateVaultUnreachable
        # A sidecar that has never needed Vault also reports 0.
        expr: >-
          count by (namespace) (
            outgate_vault_reachable == 0 and on (instance) rate(outgate_vault_requests_total{outcome="outage"}[2m]) > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Sidecars in {{ $labels.namespace }} cannot reach Vault. Cached secrets last five minutes.
          runbook_url: docs/runbook.md#outgatevaultunreachable
      - alert: OutgateAddedLatencyHigh
        expr: >-
          histogram_quantile(0.9, sum by (le, namespace, policy) (rate(outgate_added_latency_seconds_bucket[5m]))) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Outgate adds over 500 ms to a tenth of the requests under {{ $labels.namespace }}/{{ $labels.policy }}.
          runbook_url: docs/runbook.md#outgateaddedlatencyhigh
      - alert: OutgateChannelFailing
        expr: max by (channel) (outgate_review_outbox_due) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The channel {{ $labels.channel }} is not taking its notices, so on-call may not know of held actions.
          runbook_url: docs/runbook.md#outgatechannelfailing
      - alert: OutgateForgedDecision
        expr: >-
          count(
            increase(outgate_review_refused_total{reason="forged"}[10m]) > 0
            or outgate_review_refused_total{reason="forged"} unless last_over_time(outgate_review_refused_total[1h] offset 10m))
        labels: {severity: warning}
        annotations:
          summary: Review refused a decision whose signature was wrong.
          runbook_url: docs/runbook.md#outgateforgeddecision
      - alert: OutgatePolicyNotReady
        expr: max(outgate_operator_policies{ready="false"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A policy is not ready, and its pods are denied everything.
          runbook_url: docs/runbook.md#outgatepolicynotready
      - alert: OutgateUnconfinedPod
        expr: max by (agent_namespace, policy) (outgate_operator_unconfined_pods) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A pod of the policy {{ $labels.agent_namespace }}/{{ $labels.policy }} runs without a sidecar.
          runbook_url: docs/runbook.md#outgateunconfinedpod

  # In these alerts `namespace` is the agent's namespace, so that Alertmanager can route by it.
  - name: outgate-teams
    rules:
      - alert: OutgateSidecarDown
        expr: up{job="outgate-sidecar"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The sidecar of {{ $labels.namespace }}/{{ $labels.pod }} does not answer.
          runbook_url: docs/runbook.md#outgatesidecardown
      - alert: OutgateVaultRejecting
        expr: sum by (namespace) (rate(outgate_vault_requests_total{outcome="rejected"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Vault keeps rejecting logins or reads from {{ $labels.namespace }}.
          runbook_url: docs/runbook.md#outgatevaultrejecting
      - alert: OutgateApprovalWaiting
        expr: >-
          max by (namespace) (
            label_replace(outgate_review_oldest_pending_seconds, "namespace", "$1", "agent_namespace", "(.*)")) > 600
        labels: {severity: warning}
        annotations:
          summary: An action in {{ $labels.namespace }} has waited over ten minutes for a person.
          runbook_url: docs/runbook.md#outgateapprovalwaiting
      - alert: OutgateCardUnrouted
        expr: >-
          count by (namespace) (label_replace(
            increase(outgate_review_unrouted_total[10m]) > 0
            or outgate_review_unrouted_total unless last_over_time(outgate_review_unrouted_total[1h] offset 10m),
            "namespace", "$1", "agent_namespace", "(.*)"))
        labels: {severity: info}
        annotations:
          summary: A held action in {{ $labels.namespace }} did not reach its channel.
          runbook_url: docs/runbook.md#outgatecardunrouted
      - alert: OutgateManyRefusals
        expr: >-
          sum by (namespace, pod, policy) (rate(outgate_decisions_total{
            reason=~"no-rule|rule-denies|flow-denies|outside-task|ambiguous|forbidden-address|private-address"}[5m])) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps trying what its policy forbids. It may be hijacked."
          runbook_url: docs/runbook.md#outgatemanyrefusals
      - alert: OutgateModelSpendHigh
        expr: sum by (namespace, pod) (increase(outgate_model_cost_dollars_total[1h])) > 50
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has spent over $50 on models in an hour."
          runbook_url: docs/runbook.md#outgatemodelspendhigh
      - alert: OutgateModelBudgetNearlySpent
        expr: outgate_model_budget_used_ratio > 0.9
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is under a budget of tokens or cost that is nine tenths spent."
          runbook_url: docs/runbook.md#outgatemodelbudgetnearlyspent
      - alert: OutgateBudgetNearlySpent
        expr: outgate_budget_used_ratio > 0.9
        for: 1m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has spent over nine tenths of a budget."
          runbook_url: docs/runbook.md#outgatebudgetnearlyspent
