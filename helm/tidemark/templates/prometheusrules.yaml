{{- /* The files are plain Prometheus rules for every pipeline. Each release narrows them to its own. */ -}}
{{- $settings := .Values.prometheusRule -}}
{{- if $settings.enabled }}
{{- $selector := printf "namespace=%q, pipeline=%q" .Release.Namespace (include "tidemark.pipeline" .) }}
{{- $base := $settings.runbookBaseUrl | default "" | trimSuffix "/" }}
{{- $groups := list }}
{{- range $path, $_ := .Files.Glob "rules/*.yaml" }}
{{- $groups = concat $groups ($.Files.Get $path | replace `pipeline=~".+"` $selector | fromYaml).groups }}
{{- end }}
{{- range $groups }}
{{- range .rules }}
{{- if .alert }}
{{- $_ := set . "labels" (merge dict .labels ($settings.alertLabels | default dict)) }}
{{- if $base }}{{ $_ = set .annotations "runbook_url" (print $base "/" .annotations.runbook_url) }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "tidemark.metadata" (dict "root" . "name" (include "tidemark.fullname" .) "labels" $settings.labels) }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
