{{- $upkeep := dict "root" . "role" "upkeep" -}}
{{- $labels := (include "tidemark.podSettings" $upkeep | fromJson).labels -}}
{{- range $order, $args := list (list "check") (list "wait" "--timeout" .Values.upkeep.testTimeout) }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-weight" (toString $order) "helm.sh/hook-delete-policy" "before-hook-creation" }}
{{- $annotations := include "tidemark.podAnnotations" $upkeep | fromYaml | merge $hook }}
---
apiVersion: v1
kind: Pod
{{ include "tidemark.metadata" (dict "root" $ "role" "upkeep" "name" (print (include "tidemark.fullname" $) "-test-" (first $args)) "labels" $labels "annotations" $annotations) }}
spec: {{- include "tidemark.podSpec" (dict "root" $ "role" "upkeep" "args" $args "restartPolicy" "Never") | nindent 2 }}
{{- end }}
