{{- $_ := include "tidemark.pipeline" . -}}
{{- $properties := fromToml .Values.config | dig "kafka" "properties" dict -}}
{{- range $name, $_ := include "tidemark.flatten" (dict "table" $properties "prefix" "") | fromYaml -}}
{{- if regexMatch "password|secret|passphrase|key\\.pem" $name -}}
{{- fail (printf "config sets %s, and a ConfigMap is no place for a credential: give its TIDEMARK_KAFKA_ variable in a Secret" $name) -}}
{{- end -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
{{ include "tidemark.metadata" (dict "root" . "name" (include "tidemark.fullname" .)) }}
data: {{- dict "tidemark.toml" .Values.config | toYaml | nindent 2 }}
