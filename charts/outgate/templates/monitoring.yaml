{{- if .Values.monitoring.enabled -}}
{{- $labels := merge (dict "app.kubernetes.io/part-of" "outgate") .Values.monitoring.labels -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: outgate-sidecars
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {any: true}
  selector: {matchExpressions: [{key: outgate.dev/policy, operator: Exists}]}
  podMetricsEndpoints:
    - port: outgate-metrics
      interval: 30s
      relabelings:
        # An agent container could declare a port with the same name.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: outgate-sidecar}
        - {action: replace, targetLabel: job, replacement: outgate-sidecar}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: outgate
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {matchNames: {{ list .Release.Namespace .Values.node.namespace | uniq | toJson }}}
  jobLabel: app.kubernetes.io/name
  selector: {matchLabels: {app.kubernetes.io/part-of: outgate}}
  podMetricsEndpoints: [{port: metrics, interval: 30s}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: outgate
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- with .Values.monitoring.runbookUrl }}
{{- $url := . }}
{{- range $rules.groups }}{{ range .rules }}
{{- $_ := set .annotations "runbook_url" (replace "docs/runbook.md" $url .annotations.runbook_url) }}
{{- end }}{{ end }}
{{- end }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- range $path, $json := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: outgate-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  outgate-{{ base $path }}: |
    {{- toString $json | trim | nindent 4 }}
{{- end }}
{{- end }}
