{{ include "outgate.account" (list . "review") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: outgate-review}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  # A lock names the pods that a policy's status reports as unconfined.
  - {apiGroups: [outgate.dev], resources: [agentpolicies], verbs: [list]}
  # The CLI proves its user's identity with a CertificateSigningRequest that is never signed.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "outgate.metadata" (list . "review") }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [outgate-review-key], verbs: [get, update]}
