# An agent that may read one site, and must ask before it posts there.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: demo}
spec:
  serviceAccounts: [demo]
  http:
    - {name: read, hosts: [example.com]}
    - {name: post, hosts: [example.com], methods: [POST], class: write, effect: approve}
