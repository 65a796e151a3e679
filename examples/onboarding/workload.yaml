# A workload from before Outgate: it serves a port, and reads the Kubernetes API with its own token.
apiVersion: v1
kind: ServiceAccount
metadata: {name: reporter, namespace: reports}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: reporter, namespace: reports}
spec:
  selector: {matchLabels: {app: reporter}}
  template:
    metadata: {labels: {app: reporter}}
    spec:
      serviceAccountName: reporter
      containers: [{name: reporter, image: "example.com/reporter:1"}]
---
apiVersion: v1
kind: Service
metadata: {name: reporter, namespace: reports}
spec:
  selector: {app: reporter}
  ports: [{port: 80, targetPort: 8080}]
