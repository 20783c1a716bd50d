# A hosted Kafka that takes an API key over SASL PLAIN and has a public certificate, and a managed PostgreSQL with
# its provider's CA. Each role has a Secret of its own, with the rights that docs/security.md lists:
#
#   Secret                TIDEMARK_POSTGRES_URL   TIDEMARK_KAFKA_USER, _PASSWORD   TIDEMARK_CLICKHOUSE_URL
#   tidemark-init         yes                     yes                              yes
#   tidemark-producer     yes                     yes                              yes
#   tidemark-sink                                 yes                              yes
#   tidemark-reconciler   yes                     yes                              yes
#   tidemark-upkeep       yes                     yes                              yes
#
#   kubectl create configmap postgres-ca --from-file=ca.crt

config: |
  name = "shop"

  [[stream]]
  name = "orders"
  table = "public.orders"

  # Larger rows are parked without being read. `init` finds the broker's own limit by itself.
  [producer]
  max_row_bytes = "7 MiB"

  [kafka]
  partitions = 6

connections:
  env:
    TIDEMARK_KAFKA_BROKERS: kafka.example.com:9092
    TIDEMARK_KAFKA_SASL_MECHANISM: PLAIN
  files:
    TIDEMARK_POSTGRES_CA: {configMap: postgres-ca, key: ca.crt}

init:
  connections: {secret: tidemark-init}
producer:
  connections: {secret: tidemark-producer}
sink:
  connections: {secret: tidemark-sink}
  autoscaling: {enabled: true}
reconciler:
  connections: {secret: tidemark-reconciler}
upkeep:
  connections: {secret: tidemark-upkeep}
