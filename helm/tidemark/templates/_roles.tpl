{{/* The stages that this release runs, as a JSON list. */}}
{{- define "tidemark.stages" -}}
{{- $stages := list "producer" "sink" -}}
{{- range list "reconciler" "search" -}}
{{- if (get $.Values .).enabled }}{{ $stages = append $stages . }}{{ end -}}
{{- end -}}
{{- toJson $stages -}}
{{- end -}}

{{/* The servers that a role connects to, as a JSON list of the keys of networkPolicy.egress. */}}
{{- define "tidemark.servers" -}}
{{- $all := list "postgres" "kafka" "clickhouse" "schemaRegistry" -}}
{{- $databases := list "postgres" "clickhouse" -}}
{{- $fewer := dict "sink" (list "kafka" "clickhouse") "reconciler" (append $databases "kafka") "search" $databases -}}
{{- get $fewer .role | default $all | toJson -}}
{{- end -}}

{{/*
What the hooks' Jobs need before the release's own resources exist, or after they are gone: for each name, the
annotations, as JSON. Helm deletes a hook each time before it makes it, so nothing that holds data or that a stage
uses may be one. `post-delete` has resources of its own, because Argo CD up to 3.3.2 ignores it in a list.
*/}}
{{- define "tidemark.hookSupport" -}}
{{- $shared := dict "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
{{- $hooks := dict -}}
{{- if .Values.init.enabled -}}
{{- $_ := set $hooks "init" (merge (dict "helm.sh/hook" "pre-install,pre-upgrade,pre-rollback") $shared) -}}
{{- end -}}
{{- if .Values.init.removeCaptureOnUninstall -}}
{{- $_ := set $hooks "uninstall" (merge (dict "helm.sh/hook" "post-delete") $shared) -}}
{{- end -}}
{{- toJson $hooks -}}
{{- end -}}

{{/* Who has a KafkaUser or a NetworkPolicy: each of "roles", each hook, and the scheduled `init`. A JSON list of what tidemark.metadata takes. */}}
{{- define "tidemark.subjects" -}}
{{- $subjects := list -}}
{{- range .roles }}{{ $subjects = append $subjects (dict "role" .) }}{{ end -}}
{{- range $hook, $annotations := include "tidemark.hookSupport" .root | fromJson -}}
{{- $name := include "tidemark.name" (dict "root" $.root "role" $hook) -}}
{{- $subjects = append $subjects (dict "role" "init" "hook" $hook "name" $name "annotations" $annotations) -}}
{{- end -}}
{{- if .root.Values.init.schedule -}}
{{- $subjects = append $subjects (dict "role" "init" "name" (include "tidemark.name" (dict "root" .root "role" "tables"))) -}}
{{- end -}}
{{- toJson $subjects -}}
{{- end -}}

{{/* A role's `secret`, `env` and `files`, as JSON: the shared ones, then Strimzi's, then its own. */}}
{{- define "tidemark.connections" -}}
{{- $values := .root.Values -}}
{{- $own := (get $values .role).connections | default dict -}}
{{- $servers := include "tidemark.servers" . | fromJsonArray -}}
{{- $unused := list -}}
{{- range list "postgres" "kafka" "schemaRegistry" -}}
{{- if not (has . $servers) }}{{ $unused = append $unused (snakecase . | upper) }}{{ end -}}
{{- end -}}
{{- if ne .role "search" }}{{ $unused = append $unused "SEARCH" }}{{ end -}}
{{- $layers := list $values.connections -}}
{{- if $values.strimzi.users }}{{ $layers = append $layers (include "tidemark.strimzi.login" . | fromYaml) }}{{ end -}}
{{- $found := dict "secret" ($own.secret | default $values.connections.secret) "env" dict "files" dict -}}
{{- range $layer := append $layers $own -}}
{{- range $kind := list "env" "files" -}}
{{- range $variable, $source := get $layer $kind | default dict -}}
{{- if not (regexMatch (printf "^TIDEMARK_(%s)_" (join "|" $unused)) $variable) -}}
{{- $_ := unset $found.env $variable -}}
{{- $_ = unset $found.files $variable -}}
{{- $_ = set (get $found $kind) $variable $source -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- /* Not the schema's job: its message would quote the value. */ -}}
{{- range $variable, $value := $found.env -}}
{{- if and (hasSuffix "_URL" $variable) (regexMatch "://[^/@]*:.*@|password *=" $value) -}}
{{- fail (printf "%s in connections.env holds a password: move it to a Secret" $variable) -}}
{{- end -}}
{{- end -}}
{{- if not (or $found.secret $found.env $found.files) -}}
{{- fail (printf "%s has no connections: set connections.secret to a Secret with TIDEMARK_POSTGRES_URL, TIDEMARK_KAFKA_BROKERS and TIDEMARK_CLICKHOUSE_URL" .role) -}}
{{- end -}}
{{- toJson $found -}}
{{- end -}}
