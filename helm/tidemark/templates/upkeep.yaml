{{- if .Values.upkeep.enabled }}
apiVersion: apps/v1
kind: Deployment
{{ include "tidemark.metadata" (dict "root" . "role" "upkeep" "annotations" .Values.deploymentAnnotations) }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "tidemark.selector" (dict "root" . "role" "upkeep") | nindent 6 }}
      tidemark/idle: "true"
  template:
    {{- $template := include "tidemark.podTemplate" (dict "root" . "role" "upkeep" "command" (list "sleep") "args" (list "infinity") "restartPolicy" "Always") | fromYaml }}
    {{- /* Keeps `kubectl exec deploy/...` from choosing a pod of `helm test`. */}}
    {{- $_ := set $template.metadata.labels "tidemark/idle" "true" }}
    {{- toYaml $template | nindent 4 }}
{{- end }}
