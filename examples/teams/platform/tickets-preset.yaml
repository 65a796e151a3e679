# The company's ticket system, described once for every team.
apiVersion: outgate.dev/v1alpha1
kind: ClusterAgentPreset
metadata: {name: acme-tickets}
spec:
  parameters:
    projects: {description: The keys of the team's projects., list: true, pattern: "[A-Z]+"}
  hosts: [tickets.example.com]
  http:
    - {name: read, paths: ["/projects/{with.projects}/**"]}
    - {name: search, methods: [POST], paths: ["/projects/{with.projects}/search"], class: read}
    - {name: comment, methods: [POST], paths: ["/projects/{with.projects}/tickets/*/comments"], class: write}
