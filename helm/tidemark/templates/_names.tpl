{{/* Most helpers take (dict "root" $ "role" ROLE), where ROLE is a top-level key of the values. */}}

{{/* At most 44 characters, so that the longest suffix still fits in a label. */}}
{{- define "tidemark.fullname" -}}
{{- $name := contains "tidemark" .Release.Name | ternary .Release.Name (print .Release.Name "-tidemark") -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- if gt (len $name) 44 -}}
{{- $name = printf "%s-%s" (trunc 35 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "tidemark.name" -}}
{{ include "tidemark.fullname" .root }}-{{ .role }}
{{- end -}}

{{- define "tidemark.selector" -}}
app.kubernetes.io/name: tidemark
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{/* Also takes "labels". No label of the user's can displace one that a selector needs. */}}
{{- define "tidemark.labels" -}}
{{- $chart := .root.Chart -}}
{{- $own := include "tidemark.selector" . | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/version" ($chart.AppVersion | replace "+" "_") -}}
{{- $_ = set $own "app.kubernetes.io/managed-by" .root.Release.Service -}}
{{- merge $own (.labels | default dict) .root.Values.labels | toYaml -}}
{{- end -}}

{{/* Also takes "name", "namespace", "labels" and "annotations". */}}
{{- define "tidemark.metadata" -}}
metadata:
  name: {{ .name | default (include "tidemark.name" .) | quote }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  labels: {{- include "tidemark.labels" . | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}
