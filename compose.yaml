# A pipeline to try on one machine; see docs/install.md. The passwords are no secret, so ports are on loopback only.
name: tidemark

x-tidemark: &tidemark
  build: .
  environment:
    TIDEMARK_POSTGRES_URL: postgres://shop:shop@postgres:5432/shop
    TIDEMARK_KAFKA_BROKERS: kafka:9092
    TIDEMARK_CLICKHOUSE_URL: http://shop:shop@clickhouse:8123
  volumes:
    - ./examples/compose/tidemark.toml:/etc/tidemark/tidemark.toml:ro
  read_only: true
  cap_drop: [ALL]

x-patience: &patience
  interval: 5s
  timeout: 20s
  retries: 30

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: shop
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./examples/compose/schema.sql:/docker-entrypoint-initdb.d/schema.sql:ro
    healthcheck:
      <<: *patience
      # Over TCP, which the image's first, temporary server does not listen on.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shop]

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # One broker cannot hold the usual three copies.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      <<: *patience
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "localhost:9092", --list]

  clickhouse:
    image: clickhouse/clickhouse-server:26.11
    environment:
      CLICKHOUSE_USER: shop
      CLICKHOUSE_PASSWORD: shop
    ports: ["127.0.0.1:8123:8123"]
    ulimits:
      nofile: 262144
    volumes:
      - clickhouse:/var/lib/clickhouse
    healthcheck:
      <<: *patience
      test: [CMD, wget, --quiet, --spider, "http://clickhouse:8123/ping"]

  init:
    <<: *tidemark
    command: [init]
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_healthy}
      clickhouse: {condition: service_healthy}

  tidemark:
    <<: *tidemark
    command: [run]
    ports: ["127.0.0.1:9464:9464"]
    restart: on-failure
    stop_grace_period: 30s
    depends_on:
      init: {condition: service_completed_successfully}

volumes:
  postgres:
  kafka:
  clickhouse:
