# docs/kubernetes.md explains every value. An install needs image.repository, config and connections.

image:
  # Where you pushed the image that the Dockerfile builds.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The text of tidemark.toml: --set-file config=tidemark.toml
config: ""

# Each role below has a `connections` and a `pod` of its own, which override these two.
connections:
  # An existing Secret whose keys are variables, such as TIDEMARK_POSTGRES_URL.
  secret: ""
  # Variables that hold no credential. TIDEMARK_KAFKA_BROKERS: kafka:9092
  env: {}
  # Variables that are read from a mounted key. TIDEMARK_KAFKA_CA: {secret: kafka-ca, key: ca.crt}
  files: {}

pod:
  labels: {}
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Default: a stage's replicas prefer different nodes and zones.
  topologySpreadConstraints: []
  priorityClassName: ""
  serviceAccountName: ""
  # Set both to null where the platform assigns them, as OpenShift does.
  securityContext:
    runAsUser: 65532
    runAsGroup: 65532

fullnameOverride: ""
labels: {}
deploymentAnnotations: {}
logLevel: info
# "[::]" in an IPv6 cluster.
listenHost: 0.0.0.0
minReadySeconds: 15
disruptionBudgets: true

init:
  enabled: true
  # Such as [--rebuild, orders], which rebuilds once however long it stays here. A rollback never passes them.
  args: []
  # Such as "*/10 * * * *". It captures the tables that a pattern has come to match, and retires those that are gone.
  schedule: ""
  retries: 4
  deadlineSeconds: 280
  removeCaptureOnUninstall: false
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 256Mi}
  connections: {}
  pod: {}

# The requests of the three stages are from docs/performance.md. The limits leave room for rows of 20 MiB.
producer:
  # One leads, and the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 400m, memory: 128Mi}
    limits: {memory: 512Mi}
  connections: {}
  pod: {}

sink:
  replicas: 2
  autoscaling:
    enabled: false
    minReplicas: 2
    # Default: the partitions of a topic.
    maxReplicas: 0
    targetCPUUtilization: 80
    externalMetrics: []
  resources:
    requests: {cpu: 150m, memory: 192Mi}
    limits: {memory: 512Mi}
  connections: {}
  pod: {}

reconciler:
  enabled: true
  resources:
    requests: {cpu: 200m, memory: 64Mi}
    limits: {memory: 256Mi}
  connections: {}
  pod: {}

search:
  # Needs a [stream.search] in config, and TIDEMARK_SEARCH_TOKEN.
  enabled: false
  replicas: 2
  service:
    type: ClusterIP
    port: 9465
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 256Mi}
  connections: {}
  pod: {}

# An idle pod for `kubectl exec ... -- tidemark status`, and the pods of `helm test`.
upkeep:
  enabled: true
  testTimeout: 4m
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 512Mi}
  connections: {}
  pod: {}

networkPolicy:
  enabled: false
  # Who may connect. An empty list admits nobody.
  metricsFrom:
    - namespaceSelector: {}
  searchFrom:
    - podSelector: {}
  # Each role gets the rules of the servers that it uses. Add `to` to name the servers' addresses.
  egress:
    dns:
      - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    postgres:
      - ports: [{port: 5432}]
    kafka:
      - ports: [{port: 9092, endPort: 9096}]
    clickhouse:
      - ports: [{port: 8123}, {port: 8443}]
    schemaRegistry: []

serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s

prometheusRule:
  enabled: false
  labels: {}
  alertLabels: {}
  # Where docs/ is served from, such as your mirror of the repository.
  runbookBaseUrl: ""

dashboards:
  enabled: false
  # Default: the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

strimzi:
  # The name of the Kafka resource. Its operators must watch the release's namespace.
  cluster: ""
  apiVersion: kafka.strimzi.io/v1
  topics: false
  # For the streams that need more than `kafka.partitions` of the file. orders: 12
  partitions: {}
  users: false
  authentication: scram-sha-512
