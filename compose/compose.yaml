# Kafka, RabbitMQ, Prometheus, Grafana and an example worker, for trying Tidegate on one machine:
#
#   docker compose -f compose/compose.yaml up --build
#
# The dashboard is at http://127.0.0.1:3000. Every port is published on loopback only.
# The worker reads Kafka. To have it read RabbitMQ, set WORKER_BROKER=amqp://guest:guest@rabbitmq:5672/
name: tidegate

services:
  kafka:
    image: apache/kafka:4.4.0
    ports:
      - 127.0.0.1:9092:9092
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # Clients on the host use 127.0.0.1:9092; the other containers use kafka:9094.
      KAFKA_LISTENERS: HOST://:9092,CONTROLLER://localhost:9093,INTERNAL://:9094
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9094", --list]
      interval: 10s
      timeout: 20s
      start_period: 60s

  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    healthcheck:
      # As root, an early check could create an Erlang cookie that the server cannot read.
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, --quiet, check_port_listener, "5672"]
      interval: 10s
      timeout: 20s
      start_period: 60s

  worker:
    build:
      context: ..
      dockerfile: compose/Dockerfile
    ports:
      - 127.0.0.1:9464:9464
    environment:
      TIDEGATE_BROKER: ${WORKER_BROKER:-kafka://kafka:9094}
      TIDEGATE_CREATE_SOURCES: "true"
    depends_on:
      kafka:
        condition: service_healthy
      rabbitmq:
        condition: service_healthy
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s
      timeout: 5s
      start_period: 30s
    # Time to drain after SIGTERM; Docker's default is 10 s.
    stop_grace_period: 45s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: grafana/grafana:12.1.0
    ports:
      - 127.0.0.1:3000:3000
    environment:
      # Anyone on this machine may look. There is no account, so nobody can change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tidegate.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/tidegate.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/tidegate.yml:ro
      - ./grafana/tidegate.json:/etc/grafana/dashboards/tidegate.json:ro
    depends_on:
      - prometheus
