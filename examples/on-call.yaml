# An agent whose POST needs a Vault secret and a person, and the receiver that asks that person. See docs/install.md.
apiVersion: v1
kind: Namespace
metadata: {name: agents}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: demo, namespace: agents}
---
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: demo, namespace: agents}
spec:
  serviceAccounts: [demo]
  vault: {role: demo}
  credentials:
    - {name: api, vault: {mount: secret, path: demo, key: token}, inject: {bearer: {}}}
  http:
    - {name: post, hosts: [example.com], methods: [POST], class: write, effect: approve, credential: api, hold: 5m}
---
apiVersion: v1
kind: Pod
metadata: {name: agent, namespace: agents, labels: {outgate.dev/policy: demo}}
spec:
  serviceAccountName: demo
  containers: [{name: agent, image: "python:3.15", command: [sleep, infinity]}]
---
apiVersion: v1
kind: Pod
metadata: {name: on-call, namespace: outgate-system, labels: {app: on-call}}
spec:
  automountServiceAccountToken: false
  containers:
    - name: receiver
      image: python:3.15
      command: [python, /on-call/webhook-receiver.py, serve]
      env: [{name: WEBHOOK_SECRET, valueFrom: {secretKeyRef: {name: on-call, key: secret}}}]
      volumeMounts: [{name: on-call, mountPath: /on-call}]
  volumes: [{name: on-call, secret: {secretName: on-call}}]
---
apiVersion: v1
kind: Service
metadata: {name: on-call, namespace: outgate-system}
spec:
  selector: {app: on-call}
  ports: [{port: 80, targetPort: 8080}]
