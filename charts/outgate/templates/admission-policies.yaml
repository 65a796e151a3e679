{{- /* The API server evaluates these itself, so they apply while the operator is down and need no webhook call.
matchConstraints is an atomic field, so its defaults are explicit: otherwise each sync would report a diff. */ -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "outgate.admissionMetadata" "accounts" }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: outgate.dev/v1alpha1, kind: AgentPolicy}
  matchConstraints:
    matchPolicy: Equivalent
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}]
    objectSelector: {matchExpressions: [{key: outgate.dev/policy, operator: DoesNotExist}]}
    # Without the CRD this refuses every pod that it matches. The system pods that could restore it are exempt,
    # and the operator makes the CRD the binding's owner.
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ quote .Release.Namespace }}]}
  validations:
    # Audit mode refuses no pod of an existing workload.
    - expression: >-
        !(object.spec.?serviceAccountName.orValue('default') in params.spec.?serviceAccounts.orValue([])) || (
          params.spec.?mode.orValue('enforce') == 'audit' && !params.spec.?locked.orValue(false) &&
          !params.?status.?auditModeForbidden.orValue(false))
      reason: Forbidden
      messageExpression: >-
        'the service account "' + object.spec.?serviceAccountName.orValue('default') + '" belongs to the policy "' +
        params.metadata.name + '", and cannot run a pod without the sidecar; give the pod the label outgate.dev/policy: ' +
        params.metadata.name + {{ include "outgate.copyHint" . | squote }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "outgate.admissionMetadata" "audiences" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}]
    objectSelector: {matchExpressions: [{key: outgate.dev/policy, operator: DoesNotExist}]}
  validations:
    - expression: >-
        !object.spec.?volumes.orValue([]).exists(volume, volume.?projected.?sources.orValue([]).exists(source,
          source.?serviceAccountToken.?audience.orValue('').startsWith('outgate-')))
      reason: Forbidden
      message: a token whose audience starts with "outgate-" is for the sidecar alone; remove it{{ include "outgate.copyHint" . }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "outgate.admissionMetadata" "binding" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    # A write to a pod's status can change its labels too.
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE], scope: "*"}]
    # This matches if the old or the new object has the label.
    objectSelector: {matchExpressions: [{key: outgate.dev/policy, operator: Exists}]}
  validations:
    - expression: object.metadata.?labels[?'outgate.dev/policy'] == oldObject.metadata.?labels[?'outgate.dev/policy']
      reason: Forbidden
      message: the label outgate.dev/policy is fixed when a pod is admitted; start a new pod
    - expression: object.metadata.?annotations[?'outgate.dev/task'] == oldObject.metadata.?annotations[?'outgate.dev/task']
      reason: Forbidden
      message: the annotation outgate.dev/task is fixed when a pod is admitted; start a new pod
    - expression: >-
        object.spec.?initContainers.orValue([]).filter(each, each.name.startsWith('outgate-')).map(each, each.image) ==
        oldObject.spec.?initContainers.orValue([]).filter(each, each.name.startsWith('outgate-')).map(each, each.image)
      reason: Forbidden
      message: the image of Outgate's containers is fixed when a pod is admitted; start a new pod
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "outgate.admissionMetadata" "exec" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods/exec, pods/attach], operations: [CONNECT], scope: "*"}]
    objectSelector: {}
  validations:
    - expression: >-
        !(object.?container.orValue('') in ['outgate-sidecar', 'outgate-capture']) ||
        authorizer.group('outgate.dev').resource('sidecars').namespace(request.namespace).check('exec').allowed()
      reason: Forbidden
      message: the sidecar holds the policy's secrets; entering it takes the verb exec on sidecars.outgate.dev
{{- range list "accounts" "audiences" "binding" "exec" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "outgate.admissionMetadata" . }}
spec:
  policyName: outgate-{{ . }}
  validationActions: [Deny]
  {{- if eq . "accounts" }}
  # Every policy in the pod's namespace.
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
{{- end }}
