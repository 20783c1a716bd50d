apiVersion: v2
name: tidemark
description: Keeps a ClickHouse copy of PostgreSQL tables through Kafka, and proves it whole
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep before a search server stops.
kubeVersion: ">=1.30.0-0"
keywords: [postgresql, kafka, clickhouse, outbox]
annotations:
  licenses: Apache-2.0
