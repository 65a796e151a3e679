# For each alert: series under which it fires by minute 30, with these labels, and similar series under which it never does.
# Values are in promtool's notation, one each 30 s.
OutgateOperatorDown:
  fires: {'up{job="outgate-operator", pod="a"}': 0x60, 'up{job="outgate-review"}': 1x60}
  quiet: {'up{job="outgate-operator", pod="a"}': 0x60, 'up{job="outgate-operator", pod="b"}': 1x60}
OutgateOperatorStale:
  fires: {'outgate_operator_policies_confirmed_timestamp_seconds{pod="a"}': 0+30x40 1200x20}
  labels: {pod: a}
  quiet: {'outgate_operator_policies_confirmed_timestamp_seconds{pod="a"}': -15+30x60}
OutgateAdmissionSlow:
  fires:
    'outgate_operator_admission_seconds_bucket{webhook="inject-pod", le="2.5"}': 0+9x60
    'outgate_operator_admission_seconds_bucket{webhook="inject-pod", le="5.0"}': 0+10x60
    'outgate_operator_admission_seconds_bucket{webhook="inject-pod", le="+Inf"}': 0+10x60
  labels: {webhook: inject-pod}
  quiet:
    'outgate_operator_admission_seconds_bucket{webhook="inject-pod", le="2.5"}': 0+10x60
    'outgate_operator_admission_seconds_bucket{webhook="inject-pod", le="+Inf"}': 0+10x60
OutgateCertificateExpiring:
  fires: {'outgate_operator_certificate_expiry_timestamp_seconds{of="review"}': 86400x60}
  labels: {of: review}
  quiet:
    'outgate_operator_certificate_expiry_timestamp_seconds{of="review"}': 864000x60
    'outgate_operator_certificate_expiry_timestamp_seconds{of="operator"}': 600+30x60
OutgateNodeAgentDown:
  fires: {'up{job="outgate-node", pod="a"}': 0x60}
  labels: {job: outgate-node, pod: a}
  quiet: {'up{job="outgate-node"}': 1x20 0x4 1x40}
OutgateCaptureStuck:
  fires: {'outgate_node_waiting_pods{pod="a"}': 0x40 1x20}
  labels: {pod: a}
  quiet: {outgate_node_waiting_pods: 0x40 3 1 0x20}
OutgateReviewDown:
  fires: {'up{job="outgate-review"}': 1x20 stale}
  quiet: {'up{job="outgate-review"}': 1x20 0 0 1x40}
OutgateReviewUnreachable:
  fires: {'outgate_review_up{namespace="team"}': 1x40 0x20}
  labels: &team {namespace: team}
  quiet: {'outgate_review_up{namespace="team"}': 1x40 0 0 1x20}
OutgateLeaseRunningDown:
  fires: {'outgate_policy_lease_seconds{namespace="team"}': 895x50 870-30x10}
  labels: *team
  # An administrator shortens the lease.
  quiet: {'outgate_policy_lease_seconds{namespace="team"}': 891 899 893 895x30 295x30}
OutgateLeaseLapsed:
  fires: {'outgate_policy_lease_seconds{namespace="team"}': 900-30x30 0x30}
  labels: *team
  quiet: {'outgate_policy_lease_seconds{namespace="team"}': 0 895x60}
OutgatePolicyLagging:
  fires:
    'outgate_policy_generation{namespace="team", policy="p", pod="a"}': 1x40 2x20
    'outgate_policy_generation{namespace="team", policy="p", pod="b"}': 1x60
    'outgate_halted{namespace="team", policy="p", pod="a"}': 0x60
    'outgate_halted{namespace="team", policy="p", pod="b"}': 0x60
  labels: &policy {namespace: team, policy: p}
  quiet:
    'outgate_policy_generation{namespace="team", policy="p", pod="a"}': 1x60
    'outgate_policy_generation{namespace="other", policy="p", pod="b"}': 2x60
    'outgate_halted{namespace="team", policy="p", pod="a"}': 0x60
    'outgate_halted{namespace="other", policy="p", pod="b"}': 0x60
OutgateAuditBacklog:
  fires: {'outgate_unstored_records{namespace="team", pod="a"}': 0+100x60}
  labels: &pod {namespace: team, pod: a}
  quiet: {'outgate_unstored_records{namespace="team", pod="a"}': 9000-100x60}
OutgateStorageLow:
  fires: {outgate_review_storage_free_ratio: 0.5x40 0.29x20}
  quiet: {'outgate_review_storage_free_ratio{pod="a"}': 0.31x60, 'outgate_review_storage_free_ratio{pod="b"}': NaN NaN NaN}
OutgateStoppedForStorage:
  fires: {'outgate_review_storage_stops_total{agent_namespace="team"}': _x55 1x5}
  labels: {agent_namespace: team}
  quiet: {'outgate_review_refused_total{reason="late"}': 0+1x60}
OutgateCannotRecord:
  fires: {'outgate_decisions_total{namespace="team", pod="a", reason="cannot-record"}': _x55 1x5}
  labels: *pod
  quiet: {'outgate_decisions_total{namespace="team", pod="a", reason="no-rule"}': 0+1x60}
OutgateVaultSealed:
  fires: {outgate_vault_sealed: 0x50 1x10}
  quiet: {outgate_vault_sealed: 0x60}
OutgateVaultUnreachable:
  fires:
    'outgate_vault_reachable{namespace="team", instance="a"}': 1x50 0x10
    'outgate_vault_requests_total{namespace="team", instance="a", outcome="outage"}': _x50 0+15x10
  labels: *team
  quiet:
    'outgate_vault_reachable{namespace="team", instance="a"}': 0x60
    'outgate_vault_reachable{namespace="team", instance="b"}': 1x60
    'outgate_vault_requests_total{namespace="team", instance="b", outcome="outage"}': 0+1x60
OutgateAddedLatencyHigh:
  fires:
    'outgate_added_latency_seconds_bucket{namespace="team", policy="p", le="0.5"}': 0+5x60
    'outgate_added_latency_seconds_bucket{namespace="team", policy="p", le="2.5"}': 0+10x60
    'outgate_added_latency_seconds_bucket{namespace="team", policy="p", le="+Inf"}': 0+10x60
  labels: *policy
  quiet:
    'outgate_added_latency_seconds_bucket{namespace="team", policy="p", le="0.5"}': 0+19x60
    'outgate_added_latency_seconds_bucket{namespace="team", policy="p", le="2.5"}': 0+20x60
    'outgate_added_latency_seconds_bucket{namespace="team", policy="p", le="+Inf"}': 0+20x60
OutgateChannelFailing:
  fires: {'outgate_review_outbox_due{channel="pager"}': _x40 1x20}
  labels: {channel: pager}
  quiet: {'outgate_review_outbox_due{channel="pager"}': _x40 3 1 stale}
OutgateForgedDecision:
  fires: {'outgate_review_refused_total{reason="forged"}': 1x55 2x5}
  quiet: {'outgate_review_refused_total{reason="late"}': 0+1x60}
OutgatePolicyNotReady:
  fires: {'outgate_operator_policies{ready="false"}': 0x40 1x20}
  quiet: {'outgate_operator_policies{ready="false"}': 0x60, 'outgate_operator_policies{ready="true"}': 5x60}
OutgateUnconfinedPod:
  fires: {'outgate_operator_unconfined_pods{agent_namespace="team", policy="p"}': _x40 2x20}
  labels: {agent_namespace: team, policy: p}
  quiet: {'outgate_operator_unconfined_pods{agent_namespace="team", policy="p"}': _x10 1 stale}
OutgateSidecarDown:
  fires: {'up{job="outgate-sidecar", namespace="team", pod="a"}': 1x40 0x20}
  labels: {job: outgate-sidecar, namespace: team, pod: a}
  quiet: {'up{job="outgate-sidecar"}': 0x4 1x60}
OutgateVaultRejecting:
  fires: {'outgate_vault_requests_total{namespace="team", outcome="rejected"}': 0+1x60}
  labels: *team
  quiet: {'outgate_vault_requests_total{namespace="team", outcome="rejected"}': 1x20 2x40}
OutgateApprovalWaiting:
  fires: {'outgate_review_oldest_pending_seconds{namespace="outgate-system", agent_namespace="team"}': _x36 0+30x24}
  labels: *team
  quiet: {'outgate_review_oldest_pending_seconds{agent_namespace="team"}': 0+30x19 0+30x19 stale}
OutgateCardUnrouted:
  fires: {'outgate_review_unrouted_total{namespace="outgate-system", agent_namespace="team"}': _x55 1x5}
  labels: *team
  quiet: {'outgate_review_approvals_total{agent_namespace="team"}': 0+1x60}
OutgateManyRefusals:
  fires: {'outgate_decisions_total{namespace="team", pod="a", policy="p", reason="no-rule"}': 0+10x60}
  labels: {namespace: team, pod: a, policy: p}
  quiet:
    'outgate_decisions_total{namespace="team", pod="a", policy="p", reason="no-rule"}': 0+1x60
    'outgate_decisions_total{namespace="team", pod="a", policy="p", reason="locked"}': 0+100x60
OutgateModelSpendHigh:
  fires: {'outgate_model_cost_dollars_total{namespace="team", pod="a", model="m"}': 0+1x60}
  labels: *pod
  quiet: {'outgate_model_cost_dollars_total{namespace="team", pod="a", model="m"}': 900+0.3x60}
OutgateModelBudgetNearlySpent:
  fires: {'outgate_model_budget_used_ratio{namespace="team", pod="a"}': 0.4+0.01x60}
  labels: *pod
  quiet: {'outgate_model_budget_used_ratio{namespace="team", pod="a"}': 0.9x60}
OutgateBudgetNearlySpent:
  fires: {'outgate_budget_used_ratio{namespace="team", pod="a"}': 0.4+0.01x60}
  labels: *pod
  quiet: {'outgate_budget_used_ratio{namespace="team", pod="a"}': 0.9x60}
