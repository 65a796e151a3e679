# Records what the workload does, from its next pod on.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: reporter, namespace: reports}
spec:
  serviceAccounts: [reporter]
  mode: audit
