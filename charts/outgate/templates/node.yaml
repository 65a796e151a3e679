{{- if eq .Values.capture "node" }}
{{- $node := .Values.node }}
{{- /* The only privileged component. It runs in a separate namespace, so that Outgate's can enforce `restricted`. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: outgate-node, namespace: {{ quote $node.namespace }}, labels: {{ include "outgate.labels" "node" }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-node}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: outgate-node}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outgate-node}
subjects: [{kind: ServiceAccount, name: outgate-node, namespace: {{ quote $node.namespace }}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: outgate-node, namespace: {{ quote $node.namespace }}, labels: {{ include "outgate.labels" "node" }}}
spec:
  # Two pods on one node are safe: each loads the same rules in one transaction.
  updateStrategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}}
  selector: {matchLabels: {{ include "outgate.labels" "node" }}}
  template:
    metadata:
      labels: {{ include "outgate.podLabels" "node" }}
      annotations: { {{- include "outgate.scrapeAnnotations" . -}} }
    spec:
      serviceAccountName: outgate-node
      enableServiceLinks: false
      # It finds a pod's network namespace through that pod's processes.
      hostPID: true
      terminationGracePeriodSeconds: 10
      {{- include "outgate.placement" (list . "node") | nindent 6 }}
      containers:
        - {{ include "outgate.container" (list . "node") | nindent 10 | trim }}
          args: [node]
          env: [{name: NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}]
          ports: [{name: metrics, containerPort: 9090}]
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            # To open another process's namespace, to enter it, and to load rules there.
            capabilities: {drop: [ALL], add: [SYS_PTRACE, SYS_ADMIN, NET_ADMIN]}
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
{{- end }}
