{{- /* The CRDs are templates, so that Helm upgrades them. They are retained, or an uninstall would delete every policy. */}}
{{- range list "files/agentpolicies.yaml" "files/clusteragentpolicies.yaml" "files/clusteragentpresets.yaml" }}
{{- $crd := $.Files.Get . | required (print . " is missing") | fromYaml }}
---
{{ toYaml (merge $crd (dict "metadata" (dict "annotations" (include "outgate.retainAnnotations" $ | fromYaml)))) }}
{{- end }}
