# Whatever a tool returns may have been written by a stranger. After one, a public comment waits for a person.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: triage, namespace: agents}
spec:
  serviceAccounts: [triage]
  http:
    - name: build-status
      hosts: [ci.example.com]
      paths: [/builds/*/status]
      trusted: true                 # a fixed word from our own CI
    - name: tools
      hosts: [tools.example.com]
      mcp: {tools: [search_docs, fetch_log]}
      class: read
      wrap: true
    - name: comment
      hosts: [api.github.com]
      methods: [POST]
      paths: ["/repos/acme/widget/issues/{task.issue}/comments"]
      class: disclose
