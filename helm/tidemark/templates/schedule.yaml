{{- with .Values.init.schedule }}
apiVersion: batch/v1
kind: CronJob
{{ include "tidemark.metadata" (dict "root" $ "role" "init" "name" (include "tidemark.name" (dict "root" $ "role" "tables"))) }}
spec:
  schedule: {{ quote . }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 1
  jobTemplate:
    spec:
      # The next run is the retry, and goes on from where this one stopped.
      backoffLimit: 0
      activeDeadlineSeconds: 3600
      template:
        {{- include "tidemark.podTemplate" (dict "root" $ "role" "init" "args" (list "init" "--scheduled") "login" "tables" "restartPolicy" "Never") | nindent 8 }}
{{- end }}
