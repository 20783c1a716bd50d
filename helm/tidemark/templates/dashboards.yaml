{{- $settings := .Values.dashboards -}}
{{- if $settings.enabled }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
{{- $name := print (include "tidemark.fullname" $) "-dashboard-" (base $path | trimSuffix ".json") }}
---
apiVersion: v1
kind: ConfigMap
{{ include "tidemark.metadata" (dict "root" $ "name" $name "namespace" $settings.namespace "labels" $settings.labels "annotations" $settings.annotations) }}
data:
  {{- /* The sidecar puts every chart's files in one folder. */}}
  tidemark-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
