{{/* Names are fixed: a cluster has one Outgate, and running sidecars address its Services by name. */}}

{{- define "outgate.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/*
The image of the containers that are added to agents' pods. A release names its image in the chart's annotation, and
publishes a smaller one beside it. Any other image, such as a mirror or a local build, may have no such variant.
*/}}
{{- define "outgate.sidecarImage" -}}
{{- $image := include "outgate.image" . -}}
{{- $released := eq $image (index .Chart.Annotations "outgate.dev/released-image") -}}
{{ .Values.sidecar.image | default (ternary (print $image "-sidecar") $image $released) }}
{{- end }}

{{/* Annotations for objects that an uninstall retains. */}}
{{- define "outgate.retainAnnotations" -}}
{helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: Delete=false}
{{- end }}

{{/* Agents' pods outlive an uninstall, and so must the admission policies that guard them. Argument: name suffix. */}}
{{- define "outgate.admissionMetadata" -}}
metadata:
  name: outgate-{{ . }}
  labels: {app.kubernetes.io/part-of: outgate}
  annotations: {{ include "outgate.retainAnnotations" . }}
{{- end }}

{{- define "outgate.copyHint" -}}
. For kubectl debug --copy-to, add --profile=general --keep-labels --keep-annotations --share-processes=false
{{- end }}

{{/* The annotations by which a Prometheus without its operator finds a pod. Empty if PodMonitors do that. */}}
{{- define "outgate.scrapeAnnotations" -}}
{{- if not .Values.monitoring.enabled -}}
prometheus.io/scrape: "true", prometheus.io/port: "9090"
{{- end }}
{{- end }}

{{/* Argument: component name. */}}
{{- define "outgate.labels" -}}
{app.kubernetes.io/part-of: outgate, app.kubernetes.io/name: outgate-{{ . }}}
{{- end }}

{{/* Prometheus's usual pod discovery copies pod labels to targets, and alerts select by `job`. Argument: component name. */}}
{{- define "outgate.podLabels" -}}
{{ include "outgate.labels" . | fromYaml | merge (dict "job" (print "outgate-" .)) | toJson }}
{{- end }}

{{/* Arguments: root context, component name. */}}
{{- define "outgate.metadata" -}}
metadata:
  name: outgate-{{ last . }}
  namespace: {{ (first .).Release.Namespace }}
  labels: {{ include "outgate.labels" (last .) }}
{{- end }}

{{/* A ServiceAccount bound to the ClusterRole and Role of the same name. Arguments: root context, component name. */}}
{{- define "outgate.account" -}}
{{- $root := first . }}
{{- $name := last . -}}
apiVersion: v1
kind: ServiceAccount
{{ include "outgate.metadata" . }}
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: outgate-{{ $name }}
  {{- if eq . "Role" }}
  namespace: {{ $root.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: outgate-{{ $name }}}
subjects: [{kind: ServiceAccount, name: outgate-{{ $name }}, namespace: {{ $root.Release.Namespace }}}]
{{- end }}
{{- end }}

{{/* Scheduling and image pull fields. Arguments: root context, component name. */}}
{{- define "outgate.placement" -}}
{{- $values := get (first .).Values (last .) }}
{{- range $field := list "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The fields common to every container. Arguments: root context, component name. */}}
{{- define "outgate.container" -}}
name: {{ last . }}
image: {{ include "outgate.image" (first .) | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
resources: {{ toJson (get (first .).Values (last .)).resources }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe: {httpGet: {path: /ready, port: metrics}, periodSeconds: 1, failureThreshold: 300}
readinessProbe: {httpGet: {path: /ready, port: metrics}, periodSeconds: 3, timeoutSeconds: 3}
livenessProbe: {httpGet: {path: /live, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}

{{/* A pod spec up to the first container's ports and mounts. Arguments: root context, component name. */}}
{{- define "outgate.pod" -}}
{{- $name := last . -}}
serviceAccountName: outgate-{{ $name }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- /* OpenShift assigns these from the namespace's range, and refuses any other. */}}
  {{- if not ((first .).Capabilities.APIVersions.Has "security.openshift.io/v1") }}
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {matchLabels: {{ include "outgate.labels" $name }}}
{{- include "outgate.placement" . | nindent 0 }}
containers:
  - {{ include "outgate.container" . | nindent 4 | trim }}
    args: [{{ $name }}, --config, /config/config.yaml]
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    # Continue serving until every node has removed this endpoint.
    lifecycle: {preStop: {sleep: {seconds: 3}}}
{{- end }}

{{/* Arguments: root context, component name. */}}
{{- define "outgate.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "outgate.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {{ include "outgate.labels" (last .) }}}
{{- end }}
