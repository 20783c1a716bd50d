{{- /*
`init` has made the topics by the time these exist, and Strimzi adopts them. It resets whatever they leave out,
so they repeat each setting that `init` chose. Deleting one deletes its topic, so Helm and Argo CD never do.
*/ -}}
{{- if .Values.strimzi.topics }}
{{- $config := fromToml .Values.config }}
{{- $rowBytes := include "tidemark.bytes" (dig "producer" "max_row_bytes" "20 MiB" $config) }}
{{- $chosen := include "tidemark.flatten" (dict "table" (dig "kafka" "topic" dict $config) "prefix" "") | fromYaml }}
{{- $replicas := dig "kafka" "replication_factor" 0 $config | int }}
{{- $inSync := ge $replicas 3 | ternary (dict "min.insync.replicas" (div (add1 $replicas) 2 | toString)) dict }}
{{- $defaults := dict "cleanup.policy" "delete" "max.message.bytes" (add $rowBytes 1048576 | toString) }}
{{- $settings := merge dict $chosen $inSync $defaults }}
{{- /* The control topics are as durable as the data. */}}
{{- $durable := pick $settings "min.insync.replicas" "flush.messages" "flush.ms" }}
{{- if eq (get $settings "min.insync.replicas") "1" }}{{ $_ := unset $durable "min.insync.replicas" }}{{ end }}
{{- if eq (get $settings "unclean.leader.election.enable") "false" }}{{ $_ := set $durable "unclean.leader.election.enable" "false" }}{{ end }}
{{- $control := dict "partitions" 1 "config" (merge $durable (dict "cleanup.policy" "compact" "segment.bytes" "67108864")) }}
{{- $topics := dict "_progress" $control "_schemas" $control }}
{{- /* A KafkaTopic is unready for as long as its topic has more partitions than it says, so it says none unasked. */}}
{{- $partitions := .Values.init.enabled | ternary (dig "kafka" "partitions" 0 $config) (include "tidemark.partitions" .) }}
{{- $grown := .Values.strimzi.partitions | default dict }}
{{- range $config.stream }}
{{- $name := .name | default (toString .table | splitList "." | last | trimAll "\"") | toString }}
{{- if and (not .name) (or (not (regexMatch "^[A-Za-z][-_A-Za-z0-9]{0,62}$" $name)) (regexMatch "__|_at$" $name)) }}
{{- fail (printf "with strimzi.topics, give the stream of %s a `name`" (toString .table)) }}
{{- end }}
{{- if and (not .topic) (regexMatch "\"topic\":" (toJson $config.tables)) }}
{{- fail (printf "with strimzi.topics and a `topic` under [[tables]], give stream %s a `topic` too" $name) }}
{{- end }}
{{- $count := hasKey $grown $name | ternary (max (get $grown $name) (include "tidemark.partitions" $)) $partitions }}
{{- $_ := set $topics $name (dict "partitions" $count "config" $settings "own" .topic) }}
{{- end }}
{{- range $name, $_ := $grown }}
{{- if or (hasPrefix "_" $name) (not (hasKey $topics $name)) }}
{{- fail (printf "strimzi.partitions names %q, which is not a stream in config" $name) }}
{{- end }}
{{- end }}
{{- $kept := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
{{- range $suffix, $spec := $topics }}
{{- $topic := include "tidemark.topic" (dict "root" $ "stream" $suffix "own" $spec.own) }}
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
  {{- with $spec.partitions }}
  partitions: {{ . }}
  {{- end }}
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  config: {{- toYaml $spec.config | nindent 4 }}
{{- end }}
{{- else if .Values.strimzi.partitions }}
{{- fail "strimzi.partitions needs strimzi.topics: without it, add partitions with Kafka's own tools" }}
{{- end }}
