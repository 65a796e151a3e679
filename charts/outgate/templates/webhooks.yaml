{{- /* The operator writes each caBundle, so the chart contains no certificate and renders deterministically. */}}
{{- range $kind, $verb := dict "Mutating" "inject" "Validating" "check" }}
{{- $mutating := eq $kind "Mutating" }}
{{- $reading := ternary "read" "check" $mutating }}
{{- $paths := dict "pods" (print $verb "-pod") "namespaces" (print $verb "-pod") "debug" (print $verb "-debug") "policies" (print $reading "-policy") "ceilings" (print $reading "-ceiling") "presets" (print $reading "-preset") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}WebhookConfiguration
metadata:
  name: outgate
  {{- if not $mutating }}
  # Retained after an uninstall, so that a new agent pod is refused instead of starting without a sidecar.
  annotations: {{ include "outgate.retainAnnotations" $ }}
  {{- end }}
webhooks:
  {{- if $mutating }}
  # Labels the pods of a policy in audit mode. It sees other workloads' pods too, so its failure refuses none.
  - name: accounts.outgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {namespace: {{ $.Release.Namespace }}, name: outgate-operator, port: 9443, path: /bind-pod}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions: [{key: outgate.dev/policy, operator: DoesNotExist}]
    namespaceSelector:
      matchExpressions:
        - {key: outgate.dev/policy, operator: DoesNotExist}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ quote $.Release.Namespace }}]}
  {{- end }}
  {{- range $hook, $path := $paths }}
  - name: {{ $hook }}.outgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    {{- if $mutating }}
    reinvocationPolicy: IfNeeded
    {{- end }}
    clientConfig:
      service: {namespace: {{ $.Release.Namespace }}, name: outgate-operator, port: 9443, path: /{{ $path }}}
    {{- if eq $hook "policies" }}
    rules:
      - {apiGroups: [outgate.dev], apiVersions: [v1alpha1], resources: [agentpolicies], operations: [CREATE, UPDATE], scope: Namespaced}
    # A lock skips the webhook, so it succeeds even if the policy has become invalid or the operator is down.
    matchConditions:
      - name: more-than-a-lock
        expression: >-
          !(request.operation == 'UPDATE' && has(object.spec) && has(oldObject.spec) && (
            object.spec == oldObject.spec || (
              type(object.spec) == map && has(object.spec.locked) && object.spec.locked == true &&
              oldObject.spec.all(field, field in object.spec) &&
              object.spec.all(field, field == 'locked' ||
                (field in oldObject.spec && object.spec[field] == oldObject.spec[field])))))
    {{- else if eq $hook "ceilings" }}
    rules:
      - {apiGroups: [outgate.dev], apiVersions: [v1alpha1], resources: [clusteragentpolicies], operations: [CREATE, UPDATE], scope: Cluster}
    {{- else if eq $hook "presets" }}
    rules:
      - {apiGroups: [outgate.dev], apiVersions: [v1alpha1], resources: [clusteragentpresets], operations: [CREATE, UPDATE], scope: Cluster}
    {{- else }}
    rules:
      {{- if eq $hook "debug" }}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE], scope: Namespaced}
      {{- else }}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
      {{- end }}
    objectSelector:
      matchExpressions: [{key: outgate.dev/policy, operator: {{ eq $hook "namespaces" | ternary "DoesNotExist" "Exists" }}}]
    {{- end }}
    {{- if eq $hook "namespaces" }}
    # The operator's own pods must not depend on its webhook.
    namespaceSelector:
      matchExpressions:
        - {key: outgate.dev/policy, operator: Exists}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote $.Release.Namespace }}]}
    {{- end }}
  {{- end }}
{{- end }}
