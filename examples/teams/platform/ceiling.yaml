# The admin's bounds on every namespace with the label tenant.
apiVersion: outgate.dev/v1alpha1
kind: ClusterAgentPolicy
metadata: {name: tenants}
spec:
  namespaceSelector:
    matchExpressions: [{key: tenant, operator: Exists}]
  allowedHosts: [api.anthropic.com, "*.example.com", "*.{namespace}.svc"]
  vaultRoles: ["{namespace}.*"]
  vaultPaths: ["kv/data/{namespace}/**", kv/data/shared/tickets]
  credentialHosts:
    - {vaultPaths: [kv/data/shared/tickets], hosts: [tickets.example.com]}
  approvalAbove: read
  readExceptions:
    - {hosts: [search.example.com], methods: [POST], paths: [/query]}
  requiredFlows: [{name: untrusted-then-act}, {name: sensitive-then-sink}]
  requiredSignals: [secrets, sensitiveValues, remoteContent]
  requiredBudget: {requests: 10000}
  requiredApprovals: {approvers: {groups: [on-call]}}
