{{- /* Defense in depth for an agent pod whose capture rules have been removed. It also applies to the sidecar. */}}
{{- $fence := .Values.networkPolicy }}
{{- range $fence.namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outgate-agents
  namespace: {{ quote . }}
  labels: {app.kubernetes.io/part-of: outgate}
  # Agent pods continue running after an uninstall.
  annotations: {{ include "outgate.retainAnnotations" $ }}
spec:
  podSelector: {matchExpressions: [{key: outgate.dev/policy, operator: Exists}]}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{protocol: TCP, port: 14890}]
    {{- range $fence.ingress }}
    - {{ toJson . }}
    {{- end }}
  egress:
    - to: {{ toJson $fence.dns }}
      ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}}
          podSelector: {matchLabels: {app.kubernetes.io/part-of: outgate}}
      ports: [{protocol: TCP, port: 8443}]
    {{- with $fence.internetPorts }}
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 168.63.129.16/32, 169.254.0.0/16, 172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16]
        - ipBlock: {cidr: "2000::/3"}
      ports:
        {{- range . }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    {{- end }}
    {{- range $fence.egress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
