# Two replicas on one host, published on loopback only. Run ./secrets.sh once, then:
#   docker compose up --build --detach
name: effect-gateway

x-image: &image
  image: effect-gateway:local
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *image
  command: [serve, --listen, "0.0.0.0:8470", --watch]
  init: true  # reaps what an MCP server on stdio leaves behind
  restart: unless-stopped
  # Longer than drain_seconds, so that a stop leaves no effect in doubt.
  stop_grace_period: 75s
  environment:
    DATABASE_URL: postgresql://effect_gateway:${GATEWAY_PASSWORD:?run ./secrets.sh}@postgres/app
    TOOLS_DATABASE_URL: postgresql://effect_tools:${TOOLS_PASSWORD:?run ./secrets.sh}@postgres/app
    CHECKPOINT_KEY: ${CHECKPOINT_KEY:?run ./secrets.sh}
    TICKET_KEY: ${TICKET_KEY:?run ./secrets.sh}
    METRICS_TOKEN: ${METRICS_TOKEN:?run ./secrets.sh}
    OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
  volumes:
    # The folder, since a mounted file stays as it was when an editor replaces it.
    - ./config:/etc/effect-gateway:ro
    - state:/var/lib/effect-gateway
  networks: [default, backend]
  depends_on:
    migrate: { condition: service_completed_successfully }
    opa: { condition: service_started }
    collector: { condition: service_started }
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - from urllib.request import urlopen; urlopen("http://127.0.0.1:8470/readyz", timeout=2)
    interval: 5s
    start_period: 30s

services:
  gateway-1:
    <<: *replica
    ports: ["127.0.0.1:8470:8470"]

  gateway-2:
    <<: *replica
    ports: ["127.0.0.1:8471:8470"]

  # The one service that holds the owner's password.
  migrate:
    <<: *image
    pull_policy: build
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    command: [migrate, --gateway-role, effect_gateway, --tools-role, effect_tools]
    environment:
      DATABASE_URL: postgresql://effect_owner:${OWNER_PASSWORD:?run ./secrets.sh}@postgres/app
    volumes:
      - ./config:/etc/effect-gateway:ro
    networks: [backend]
    depends_on:
      postgres: { condition: service_healthy }

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./secrets.sh}
      OWNER_PASSWORD: ${OWNER_PASSWORD:?run ./secrets.sh}
      GATEWAY_PASSWORD: ${GATEWAY_PASSWORD:?run ./secrets.sh}
      TOOLS_PASSWORD: ${TOOLS_PASSWORD:?run ./secrets.sh}
    volumes:
      - ../roles.sql:/docker-entrypoint-initdb.d/1-roles.sql:ro
      - ./ledger.sql:/docker-entrypoint-initdb.d/2-ledger.sql:ro
      - database:/var/lib/postgresql
    networks: [backend]
    healthcheck:
      # Over TCP, which the server offers only once those scripts have run.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres, --dbname=app]
      interval: 2s
      retries: 30

  # Whoever reaches it can replace the policy, so it is on the internal network only.
  opa:
    image: openpolicyagent/opa:1.17.0
    restart: unless-stopped
    command: [run, --server, --skip-version-check, --log-level=error, "--addr=0.0.0.0:8181", /policy]
    volumes:
      - ../../policies/default.rego:/policy/default.rego:ro
      - ../../policies/lib:/policy/lib:ro
    networks: [backend]

  collector:
    image: otel/opentelemetry-collector:0.148.0
    restart: unless-stopped
    volumes:
      - ./collector.yaml:/etc/otelcol/config.yaml:ro

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [metrics_token]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/effect-gateway/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro

networks:
  default:
  backend: { internal: true }

secrets:
  metrics_token: { environment: METRICS_TOKEN }

volumes:
  database:
  # The latest checkpoint that was signed, by which a restored database is noticed.
  state:
