{{- /*
`init` has made the topics by the time these exist, and Strimzi adopts them. It resets whatever they leave out,
so they repeat each setting that `init` chose. Deleting one deletes its topic, so Helm and Argo CD never do.
*/ -}}
{{- if .Values.strimzi.topics }}
{{- $pipeline := include "tidemark.pipeline" . }}
{{- $config := fromToml .Values.config }}
{{- $rowBytes := include "tidemark.bytes" (dig "producer" "max_row_bytes" "20 MiB" $config) }}
{{- $chosen := include "tidemark.flatten" (dict "table" (dig "kafka" "topic" dict $config) "prefix" "") | fromYaml }}
{{- $settings := merge $chosen (dict "cleanup.policy" "delete" "max.message.bytes" (add $rowBytes 1048576 | toString)) }}
{{- $control := dict "partitions" 1 "config" (dict "cleanup.policy" "compact" "segment.bytes" "67108864") }}
{{- $topics := dict "_progress" $control "_schemas" $control }}
{{- range $config.stream }}
{{- $_ := set $topics (toString .name) (dict "partitions" (include "tidemark.partitions" $) "config" $settings) }}
{{- end }}
{{- $kept := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
{{- range $suffix, $spec := $topics }}
{{- $topic := print $pipeline "." $suffix }}
{{- $name := $topic }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?\\.[a-z]([-a-z0-9]*[a-z0-9])?$" $topic) }}
{{- $name = print (regexReplaceAll "[^a-z0-9]+" (lower $topic) "-") "-" (sha256sum $topic | trunc 8) }}
{{- end }}
---
apiVersion: {{ $.Values.strimzi.apiVersion }}
kind: KafkaTopic
{{ include "tidemark.metadata" (dict "root" $ "name" $name "labels" (include "tidemark.strimzi.labels" $ | fromYaml) "annotations" $kept) }}
spec:
  topicName: {{ quote $topic }}
  partitions: {{ $spec.partitions }}
  {{- with dig "kafka" "replication_factor" 0 $config }}
  replicas: {{ . }}
  {{- end }}
  config: {{- toYaml $spec.config | nindent 4 }}
{{- end }}
{{- end }}
