{{- range $role := include "tidemark.stages" . | fromJsonArray }}
{{- $stage := dict "root" $ "role" $role }}
---
apiVersion: v1
kind: Service
{{ include "tidemark.metadata" (dict "root" $ "role" $role "name" (print (include "tidemark.name" $stage) "-metrics")) }}
spec:
  clusterIP: None
  # A stage that is failing has the metrics that matter most.
  publishNotReadyAddresses: true
  selector: {{- include "tidemark.selector" $stage | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
{{- end }}
{{- if .Values.search.enabled }}
{{- $isSearchable := false }}
{{- range (fromToml .Values.config).stream }}{{ if hasKey . "search" }}{{ $isSearchable = true }}{{ end }}{{ end }}
{{- if not $isSearchable }}
{{- fail "search.enabled is set, and no stream in config has a [stream.search]: add one, as docs/search.md shows" }}
{{- end }}
{{- $service := .Values.search.service }}
---
apiVersion: v1
kind: Service
{{ include "tidemark.metadata" (dict "root" . "role" "search" "annotations" $service.annotations) }}
spec:
  type: {{ $service.type }}
  selector: {{- include "tidemark.selector" (dict "root" . "role" "search") | nindent 4 }}
  ports:
    - {name: http, port: {{ $service.port }}, targetPort: search}
{{- end }}
