{{ include "outgate.account" (list . "operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-operator}
rules:
  - {apiGroups: [outgate.dev], resources: [agentpolicies], verbs: [get, list, watch]}
  - {apiGroups: [outgate.dev], resources: [agentpolicies/status, clusteragentpolicies/status], verbs: [patch]}
  - {apiGroups: [outgate.dev], resources: [clusteragentpolicies, clusteragentpresets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # A namespace's labels select its default policy and its ceilings.
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  # To find pods that started before their policy.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  # The operator makes the CRD the owner of this binding. Some clusters require `delete` for setting an owner.
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], resourceNames: [agentpolicies.outgate.dev], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingadmissionpolicybindings], resourceNames: [outgate-accounts], verbs: [get, patch, delete]}
  # For upstreamCA.
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  # The operator writes caBundle.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [outgate]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "outgate.metadata" (list . "operator") }}
rules:
  {{- if .Values.certManager.enabled }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [outgate-operator-tls, outgate-review-tls], verbs: [get]}
  {{- else }}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [outgate-ca], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [outgate-review-tls], verbs: [get, update]}
  {{- end }}
