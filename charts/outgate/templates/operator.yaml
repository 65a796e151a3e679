{{- $install := pick .Values "vault" "otlp" "capture" "probeSources" "upstreamCA" "upstreamProxy" "noProxy" "clusterDomain" }}
{{- $_ := set $install "namespace" .Release.Namespace }}
{{- $_ = set $install "image" (include "outgate.sidecarImage" .) }}
{{- $_ = set $install "imagePullPolicy" .Values.image.pullPolicy }}
{{- $_ = set $install "imagePullSecrets" .Values.image.pullSecrets }}
{{- $_ = set $install "sidecarResources" .Values.sidecar.resources }}
{{- $_ = set $install "scrapeAnnotations" (not .Values.monitoring.enabled) }}
{{- $login := .Values.upstreamProxyLogin }}
{{- $more := dict "install" $install "lease" .Values.lease "certManager" .Values.certManager.enabled "proxyLoginDir" (empty $login | ternary "" "/proxy-login") }}
{{- $config := pick .Values.operator "resync" "certificateLifetime" | merge $more | toYaml -}}
apiVersion: v1
kind: ConfigMap
{{ include "outgate.metadata" (list . "operator") }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "outgate.metadata" (list . "operator") }}
spec:
  replicas: {{ .Values.operator.replicas }}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}}
  selector: {matchLabels: {{ include "outgate.labels" "operator" }}}
  template:
    metadata:
      labels: {{ include "outgate.podLabels" "operator" }}
      annotations: {outgate.dev/config: {{ sha256sum $config | quote }}, {{ include "outgate.scrapeAnnotations" . }}}
    spec:
      {{- include "outgate.pod" (list . "operator") | nindent 6 }}
          ports:
            - {name: admission, containerPort: 9443}
            - {name: feed, containerPort: 8443}
            - {name: metrics, containerPort: 9090}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $login }}
            - {name: proxy-login, mountPath: /proxy-login, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: outgate-operator}}
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- if $login }}
        - name: proxy-login
          secret: {secretName: {{ quote $login }}, items: [{key: username, path: username}, {key: password, path: password}]}
        {{- end }}
---
apiVersion: v1
kind: Service
{{ include "outgate.metadata" (list . "operator") }}
spec:
  selector: {{ include "outgate.labels" "operator" }}
  ports:
    - {name: feed, port: 443, targetPort: feed}
    - {name: admission, port: 9443, targetPort: admission}
---
{{ include "outgate.disruptionBudget" (list . "operator") }}
