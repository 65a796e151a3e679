# An agent that reads the web queues work for one that can restart servers. The store carries its label across.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: researcher, namespace: agents}
spec:
  serviceAccounts: [researcher]
  http:
    - name: web
      hosts: [news.example.com]
    - name: enqueue
      hosts: [queue.example.com]
      methods: [POST]
      paths: [/work]
      class: write
      trusted: true
      store: work-queue
---
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: operator, namespace: agents}
spec:
  serviceAccounts: [operator]
  http:
    - name: dequeue
      hosts: [queue.example.com]
      paths: [/work/next]
      trusted: true                 # as trusted as its writers: their labels come with it
      store: work-queue
    - name: restart
      hosts: [fleet.example.com]
      methods: [POST]
      paths: [/servers/*/restart]
      class: destructive
      trusted: true
