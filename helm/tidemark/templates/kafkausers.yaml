{{- $strimzi := .Values.strimzi -}}
{{- if $strimzi.users }}
{{- $pipeline := include "tidemark.pipeline" . }}
{{- $rights := include "tidemark.strimzi.rights" . | fromYaml }}
{{- /* What each name in those rights stands for among the topics. A prefix ends in `*`. */}}
{{- $config := fromToml .Values.config }}
{{- $data := list }}
{{- range concat (list dict) ($config.stream | default list) ($config.tables | default list) }}
{{- $data = append $data (regexReplaceAll "\\*.*" (include "tidemark.topic" (dict "root" $ "stream" "*" "own" .topic)) "*") }}
{{- end }}
{{- $schemas := include "tidemark.topic" (dict "root" . "stream" "_schemas") }}
{{- $topics := dict ".*" (uniq $data) "._*" (list (first $data | replace "*" "_*")) "._schemas" (list $schemas) }}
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
      {{- $granted := get $rights .role }}
      {{- if and (eq (.hook | default "") "init") (has "--drop-data" ($.Values.init.args | default list)) }}
      {{- $granted = append $granted (list "topic" ".*" "Delete") }}
      {{- end }}
      {{- range $right := $granted }}
      {{- range eq (first $right) "topic" | ternary (get $topics (index $right 1)) (list (print $pipeline (index $right 1))) }}
      - resource:
          type: {{ first $right }}
          name: {{ trimSuffix "*" . | quote }}
          patternType: {{ hasSuffix "*" . | ternary "prefix" "literal" }}
        operations: {{ slice $right 2 | toJson }}
      {{- end }}
      {{- end }}
{{- end }}
{{- end }}
