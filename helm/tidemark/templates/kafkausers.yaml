{{- $strimzi := .Values.strimzi -}}
{{- if $strimzi.users }}
{{- $pipeline := include "tidemark.pipeline" . }}
{{- $rights := include "tidemark.strimzi.rights" . | fromYaml }}
{{- if not (include "tidemark.hasHooks" .) }}{{ $_ := unset $rights "init" }}{{ end }}
{{- range $role, $rules := $rights }}
{{- $user := dict "root" $ "role" $role "labels" (include "tidemark.strimzi.labels" $ | fromYaml) }}
{{- /* This one exists only while its Job runs. The others keep their passwords through an upgrade. */}}
{{- if eq $role "init" }}{{ $_ := set $user "annotations" (include "tidemark.hookSupport" $ | fromYaml) }}{{ end }}
---
apiVersion: {{ $strimzi.apiVersion }}
kind: KafkaUser
{{ include "tidemark.metadata" $user }}
spec:
  authentication: {type: {{ $strimzi.authentication }}}
  authorization:
    type: simple
    acls:
      {{- range $rules }}
      {{- $name := print $pipeline (index . 1) }}
      - resource:
          type: {{ first . }}
          name: {{ trimSuffix "*" $name | quote }}
          patternType: {{ hasSuffix "*" $name | ternary "prefix" "literal" }}
        operations: {{ slice . 2 | toJson }}
      {{- end }}
      {{- if and (eq $role "init") (has "--drop-data" ($.Values.init.args | default list)) }}
      - resource: {type: topic, name: "{{ $pipeline }}.", patternType: prefix}
        operations: [Delete]
      {{- end }}
{{- end }}
{{- end }}
