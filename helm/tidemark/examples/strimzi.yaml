# Beside a Strimzi cluster named `events`, in its namespace, with a TLS listener on 9093 that takes SCRAM-SHA-512
# and with `authorization: {type: simple}`. Strimzi makes a Kafka user for each role. The Secret has the rest:
#
#   kubectl create secret generic tidemark \
#     --from-literal=TIDEMARK_POSTGRES_URL=... --from-literal=TIDEMARK_CLICKHOUSE_URL=...

config: |
  name = "shop"

  [[stream]]
  name = "orders"
  table = "public.orders"

  [kafka]
  replication_factor = 3

  [kafka.topic]
  min.insync.replicas = 2
  retention.ms = 604800000

connections:
  secret: tidemark
  env:
    TIDEMARK_KAFKA_BROKERS: events-kafka-bootstrap:9093
  files:
    TIDEMARK_KAFKA_CA: {secret: events-cluster-ca-cert, key: ca.crt}

strimzi:
  cluster: events
  topics: true
  users: true

networkPolicy:
  enabled: true
  egress:
    kafka:
      - to:
          - podSelector:
              matchLabels: {strimzi.io/name: events-kafka}
        ports: [{port: 9093}]

serviceMonitor:
  enabled: true
prometheusRule:
  enabled: true
dashboards:
  enabled: true
