{{- define "tidemark.strimzi.labels" -}}
strimzi.io/cluster: {{ .Values.strimzi.cluster | required "strimzi.cluster is empty: set it to the name of the Kafka resource" | quote }}
{{- end -}}

{{/* A role's connections from the Secret that Strimzi makes for its KafkaUser, under the same name. Also takes "login". */}}
{{- define "tidemark.strimzi.login" -}}
{{- $user := include "tidemark.name" (dict "root" .root "role" (.login | default .role)) | quote -}}
{{- if eq .root.Values.strimzi.authentication "tls" }}
files:
  TIDEMARK_KAFKA_CERT: {secret: {{ $user }}, key: user.crt}
  TIDEMARK_KAFKA_KEY: {secret: {{ $user }}, key: user.key}
{{- else }}
env:
  TIDEMARK_KAFKA_USER: {{ $user }}
  TIDEMARK_KAFKA_SASL_MECHANISM: SCRAM-SHA-512
files:
  TIDEMARK_KAFKA_PASSWORD: {secret: {{ $user }}, key: password}
{{- end }}
{{- end -}}

{{/* Each role's least rights, as in docs/security.md: [type, name after the pipeline's, operations...]. */}}
{{- define "tidemark.strimzi.rights" -}}
init:
  - [topic, ".*", Create, Describe, DescribeConfigs]
  - [topic, "._*", Read]
  - [topic, ._schemas, Write]
  - [group, .sink, Describe]
producer:
  - [topic, ".*", Write, DescribeConfigs]
  - [topic, "._*", Read]
  - [group, .sink, Describe]
  - [transactionalId, .producer, Write]
sink:
  - [topic, ".*", Read]
  - [group, .sink, Read]
reconciler:
  - [topic, ".*", Read, DescribeConfigs]
  - [group, .sink, Describe]
upkeep:
  - [topic, ".*", Read, DescribeConfigs]
  - [group, .sink, Describe]
{{- end -}}
