{{/* What the chart reads from tidemark.toml. `tidemark init` judges the rest, before anything rolls. */}}

{{- define "tidemark.pipeline" -}}
{{- $text := .Values.config | required "config is empty: pass --set-file config=tidemark.toml" -}}
{{- $config := fromToml $text -}}
{{- if $config.Error -}}
{{- fail (printf "config is not TOML in UTF-8 (%s): pass the file's text, with --set-file config=tidemark.toml" $config.Error) -}}
{{- else if not (and (kindIs "string" $config.name) (or (kindIs "slice" $config.stream) (kindIs "slice" $config.tables))) -}}
{{- fail "config needs a `name` and a [[stream]] or [[tables]]: see docs/configuration.md" -}}
{{- else if not (regexMatch "^[A-Za-z][-_A-Za-z0-9]*$" $config.name) -}}
{{- /* It goes into ACLs and queries before `init` sees it. */ -}}
{{- fail (printf "%q cannot name a pipeline: start it with a letter, and use only ASCII letters, digits, `_` and `-`" $config.name) -}}
{{- end -}}
{{- $config.name | default "" -}}
{{- end -}}

{{- define "tidemark.partitions" -}}
{{- fromToml .Values.config | dig "kafka" "partitions" 4 -}}
{{- end -}}

{{/* Takes "root", "stream", and "own" for the stream's own `topic`. */}}
{{- define "tidemark.topic" -}}
{{- $template := .own | default (fromToml .root.Values.config | dig "kafka" "topic_template" "{pipeline}.{stream}") -}}
{{- $topic := toString $template | replace "{pipeline}" (include "tidemark.pipeline" .root) | replace "{stream}" .stream -}}
{{- if not (regexMatch "^[A-Za-z0-9][-._A-Za-z0-9*]*$" $topic) -}}
{{- fail (printf "%q cannot name a topic: see docs/whole-database.md" (toString $template)) -}}
{{- end -}}
{{- $topic -}}
{{- end -}}

{{/* Kafka's names have dots, which TOML reads as nesting. Takes "table" and "prefix", and gives YAML. */}}
{{- define "tidemark.flatten" -}}
{{- range $name, $value := .table }}
{{- if kindIs "map" $value }}
{{- include "tidemark.flatten" (dict "table" $value "prefix" (print $.prefix $name ".")) }}
{{- else }}
{{ print $.prefix $name | quote }}: {{ toString $value | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The bytes in a size such as "20 MiB". */}}
{{- define "tidemark.bytes" -}}
{{- $text := toString . | nospace | lower | trimSuffix "b" -}}
{{- $number := regexFind "^[0-9.]+" $text -}}
{{- $units := dict "" 1 "k" 1000 "ki" 1024 "m" 1000000 "mi" 1048576 "g" 1000000000 "gi" 1073741824 -}}
{{- $unit := get $units (trimPrefix $number $text) -}}
{{- if not (and $number $unit) }}{{ fail (printf "config has the size %q: write it like \"20 MiB\"" (toString .)) }}{{ end -}}
{{- mulf $number $unit | int64 -}}
{{- end -}}
