apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: research, namespace: team-b}
spec:
  serviceAccounts: [research]
  vault: {role: team-b.research}
  credentials:
    - {name: tickets, vault: {mount: kv, path: shared/tickets, key: token}, inject: {bearer: {}}}
  http:
    - {name: tickets, preset: acme-tickets, with: {projects: [LAB]}, credential: tickets}
    - {name: search, hosts: [search.example.com], methods: [POST], paths: [/query], class: read}
