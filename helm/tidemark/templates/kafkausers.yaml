{{- $strimzi := .Values.strimzi -}}
{{- if $strimzi.users }}
{{- $pipeline := include "tidemark.pipeline" . }}
{{- $rights := include "tidemark.strimzi.rights" . | fromYaml }}
{{- /* A hook's user exists only while its Job runs. The others keep their passwords through an upgrade. */}}
{{- range include "tidemark.subjects" (dict "root" . "roles" (without (append (include "tidemark.stages" . | fromJsonArray) "upkeep") "search")) | fromJsonArray }}
{{- $user := merge (dict "labels" (include "tidemark.strimzi.labels" $ | fromYaml)) . }}
{{- $_ := set $user "root" $ }}
---
apiVersion: {{ $strimzi.apiVersion }}
kind: KafkaUser
{{ include "tidemark.metadata" $user }}
spec:
  authentication: {type: {{ $strimzi.authentication }}}
  authorization:
    type: simple
    acls:
      {{- range get $rights .role }}
      {{- $name := print $pipeline (index . 1) }}
      - resource:
          type: {{ first . }}
          name: {{ trimSuffix "*" $name | quote }}
          patternType: {{ hasSuffix "*" $name | ternary "prefix" "literal" }}
        operations: {{ slice . 2 | toJson }}
      {{- end }}
      {{- if and (eq (.hook | default "") "init") (has "--drop-data" ($.Values.init.args | default list)) }}
      - resource: {type: topic, name: "{{ $pipeline }}.", patternType: prefix}
        operations: [Delete]
      {{- end }}
{{- end }}
{{- end }}
