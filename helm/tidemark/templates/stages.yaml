{{- $commands := dict "producer" "produce" "sink" "sink" "reconciler" "reconcile" "search" "serve" -}}
{{- range $role := include "tidemark.stages" . | fromJsonArray }}
{{- $stage := dict "root" $ "role" $role }}
{{- $values := get $.Values $role }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "tidemark.metadata" (dict "root" $ "role" $role "annotations" $.Values.deploymentAnnotations) }}
spec:
  {{- if eq $role "reconciler" }}
  replicas: 1
  # Two would only make the same passes twice, and rows flow without one.
  strategy: {type: Recreate}
  {{- else }}
  {{- if not (dig "autoscaling" "enabled" false $values) }}
  replicas: {{ $values.replicas }}
  {{- end }}
  # A standby is ready, so a new producer need not lead before an old one leaves and hands over the lease.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- end }}
  minReadySeconds: {{ $.Values.minReadySeconds }}
  selector:
    matchLabels: {{- include "tidemark.selector" $stage | nindent 6 }}
  template:
    {{- include "tidemark.podTemplate" (dict "root" $ "role" $role "args" (list (get $commands $role)) "restartPolicy" "Always") | nindent 4 }}
{{- if and $.Values.disruptionBudgets (ne $role "reconciler") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "tidemark.metadata" $stage }}
spec:
  maxUnavailable: 1
  # While a server is away no pod is ready, and that must not block the draining of nodes.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tidemark.selector" $stage | nindent 6 }}
{{- end }}
{{- end }}
