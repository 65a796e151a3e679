{{- if .Values.certManager.enabled }}
{{- range $name := list "operator" "review" }}
{{- $short := printf "outgate-%s.%s.svc" $name $.Release.Namespace }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "outgate.metadata" (list $ $name) }}
spec:
  secretName: outgate-{{ $name }}-tls
  commonName: outgate-{{ $name }}
  dnsNames: [{{ $short }}.{{ $.Values.clusterDomain }}, {{ $short }}]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  {{- $_ := required "certManager.issuerRef.name is missing; name an issuer that gives a ca.crt" $.Values.certManager.issuerRef.name }}
  issuerRef: {{ toJson $.Values.certManager.issuerRef }}
{{- end }}
{{- end }}
