apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: triage, namespace: team-a}
spec:
  serviceAccounts: [triage]
  vault: {role: team-a.triage}
  credentials:
    - {name: tickets, vault: {mount: kv, path: shared/tickets, key: token}, inject: {bearer: {}}}
  http:
    - {name: tickets, preset: acme-tickets, with: {projects: [WEB, APP]}, credential: tickets}
