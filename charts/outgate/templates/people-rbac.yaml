apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outgate-author
  labels: {rbac.authorization.k8s.io/aggregate-to-admin: "true"}
rules:
  - {apiGroups: [outgate.dev], resources: [agentpolicies], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
---
{{- /* Ceilings and presets are cluster-scoped, so a RoleBinding to outgate-author cannot grant reading them. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-ceiling-reader}
rules:
  - {apiGroups: [outgate.dev], resources: [clusteragentpolicies, clusteragentpresets], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-viewer}
rules:
  - {apiGroups: [outgate.dev], resources: [approvals, sessions, locks, stores], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-auditor}
rules:
  - {apiGroups: [outgate.dev], resources: [approvals, sessions, locks, stores], verbs: [get]}
  - {apiGroups: [outgate.dev], resources: [records], verbs: [get, export]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-dispatcher}
rules:
  - {apiGroups: [outgate.dev], resources: [tasks], verbs: [issue]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-approver}
rules:
  - {apiGroups: [outgate.dev], resources: [approvals], verbs: [get, answer]}
  - {apiGroups: [outgate.dev], resources: [sessions], verbs: [get, revoke]}
  - {apiGroups: [outgate.dev], resources: [locks], verbs: [get, lock, unlock]}
  - {apiGroups: [outgate.dev], resources: [stores], verbs: [get, review]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-login}
rules:
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: outgate-login, namespace: {{ .Release.Namespace }}}
rules:
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:outgate-review:https"]
    verbs: [get, create, delete]
{{- with .Values.review.users }}
{{- /* subjects is an atomic field, so its default is explicit: otherwise a second server-side apply would conflict. */}}
{{- $subjects := list }}
{{- range . }}
{{- $default := ternary (dict) (dict "apiGroup" "rbac.authorization.k8s.io") (eq .kind "ServiceAccount") }}
{{- $subjects = append $subjects (merge (deepCopy .) $default) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: outgate-login}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outgate-login}
subjects: {{ toJson $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: outgate-login, namespace: {{ $.Release.Namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: outgate-login}
subjects: {{ toJson $subjects }}
{{- end }}
