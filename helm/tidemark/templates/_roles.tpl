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
{{- $fewer := dict "sink" (list "kafka" "clickhouse") "reconciler" $databases "search" $databases -}}
{{- get $fewer .role | default $all | toJson -}}
{{- end -}}

{{/* Whether the hooks run `tidemark` at all. Empty for no. */}}
{{- define "tidemark.hasHooks" -}}
{{- if or .Values.init.enabled .Values.init.removeCaptureOnUninstall }}true{{ end -}}
{{- end -}}

{{/*
The annotations of what a hook's Job needs before the release's own resources exist, or after they are gone.
Helm deletes a hook each time before it makes it, so nothing that holds data or that a stage uses may be one.
*/}}
{{- define "tidemark.hookSupport" -}}
{{- $events := .Values.init.enabled | ternary (list "pre-install" "pre-upgrade" "pre-rollback") list -}}
{{- if .Values.init.removeCaptureOnUninstall }}{{ $events = append $events "post-delete" }}{{ end -}}
helm.sh/hook: {{ join "," $events | quote }}
helm.sh/hook-weight: "-1"
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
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
