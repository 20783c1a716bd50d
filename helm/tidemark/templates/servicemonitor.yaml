{{- $monitor := .Values.serviceMonitor -}}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "tidemark.metadata" (dict "root" . "name" (include "tidemark.fullname" .) "labels" $monitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "tidemark.selector" (dict "root" .) | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ $monitor.interval }}}
{{- end }}
