{{- $review := .Values.review }}
{{- $postgres := $review.database.secret }}
{{- $config := dict "lease" .Values.lease }}
{{- range $field := list "url" "defaultChannel" "bodyRetention" "channels" "people" "oidc" "audit" }}
{{- with get $review $field }}{{ $_ := set $config $field . }}{{ end }}
{{- end }}
{{- $_ := set $config "tls" (dict "certFile" "/tls/tls.crt" "keyFile" "/tls/tls.key") }}
{{- $_ = set $config "serviceUrl" (printf "http://outgate-review.%s.svc" .Release.Namespace) }}
{{- $_ = set $config "keySecret" (dict "namespace" .Release.Namespace "name" "outgate-review-key") }}
{{- $_ = set $config "database" (ternary (dict "path" "/data/review.db") (dict "urlFile" "/data/url") (empty $postgres)) -}}
apiVersion: v1
kind: ConfigMap
{{ include "outgate.metadata" (list . "review") }}
data:
  config.yaml: |
    {{- toYaml $config | nindent 4 }}
---
# Review writes this once, with its key for held bodies and tickets.
apiVersion: v1
kind: Secret
metadata:
  name: outgate-review-key
  namespace: {{ .Release.Namespace }}
  annotations: {{ include "outgate.retainAnnotations" . }}
{{- if not (or $postgres $review.storage.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "outgate.metadata" (list . "review") }}
  annotations: {{ include "outgate.retainAnnotations" . }}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote $review.storage.size }}}}
  {{- with $review.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "outgate.metadata" (list . "review") }}
spec:
  {{- if $postgres }}
  replicas: {{ $review.replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0}}
  {{- else }}
  # SQLite has one writer.
  replicas: {{ min 1 $review.replicas }}
  strategy: {type: Recreate}
  {{- end }}
  selector: {matchLabels: {{ include "outgate.labels" "review" }}}
  template:
    metadata:
      labels: {{ include "outgate.podLabels" "review" }}
      annotations: {outgate.dev/config: {{ toYaml $config | sha256sum | quote }}, {{ include "outgate.scrapeAnnotations" . }}}
    spec:
      {{- include "outgate.pod" (list . "review") | nindent 6 }}
          ports:
            - {name: https, containerPort: 8443}
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- range $index, $name := $review.secrets }}
            - {name: secret-{{ $index }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: outgate-review}}
        # The operator or cert-manager creates this Secret, and the pod waits for it.
        - {name: tls, secret: {secretName: outgate-review-tls}}
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
        - name: data
          {{- if $postgres }}
          secret: {secretName: {{ quote $postgres }}, items: [{key: {{ quote $review.database.key }}, path: url}]}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ $review.storage.existingClaim | default "outgate-review" | quote }}}
          {{- end }}
        {{- range $index, $name := $review.secrets }}
        - {name: secret-{{ $index }}, secret: {secretName: {{ quote $name }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
{{ include "outgate.metadata" (list . "review") }}
spec:
  selector: {{ include "outgate.labels" "review" }}
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: http, port: 80, targetPort: http}
{{- if $postgres }}
---
{{ include "outgate.disruptionBudget" (list . "review") }}
{{- end }}
