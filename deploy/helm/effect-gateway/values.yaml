# server.name: it names the log, and is part of the keys that tools see. Set it before the first
# install, so that those keys survive the loss of the database, and never change it.
name: ""

image:
  # Build it from deploy/Dockerfile, and name where you pushed it.
  repository: effect-gateway
  tag: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2
# Processes in each pod. Each uses a core, and up to 25 connections to the database.
workers: 1

# Secrets that you make before installing. The chart holds no secret itself.
secrets:
  # Its keys become variables of the replicas: DATABASE_URL, CHECKPOINT_KEY, TICKET_KEY,
  # METRICS_TOKEN, TOOLS_DATABASE_URL if database.toolsRole is set, and any that `config` names.
  gateway: effect-gateway
  # Holds DATABASE_URL, of the schema's owner. Only the migration job reads it.
  owner: effect-gateway-owner
  # Of the type kubernetes.io/tls. With it the replicas serve HTTPS, and follow its renewals.
  tls: ""

database:
  # The migration job gives these roles their privileges. Empty where one role does everything.
  gatewayRole: effect_gateway
  toolsRole: ""  # such as effect_tools. SQL tools need it.

# How long running calls get at a stop. Keep it above the longest timeout_seconds of a tool.
drainSeconds: 60
# How long a stopping pod still takes calls, while the service stops sending them.
preStopSeconds: 5
# More keys of [server], such as lease_seconds.
server: {}
telemetry:
  log_format: json
  log_calls: true
# The rest of gateway.toml, as text: [tools.*], [policy], [oidc.*], [webhooks.*], [limits].
config: ""
# Whether running pods take a change of `config` up. Otherwise it replaces them. With this on, an
# upgrade succeeds even if they refuse the change, so watch the alert ReloadRefused.
reload: false
# The ports of tools that have their own, each set in `config` as listen = "0.0.0.0:PORT". The
# service and the network policy then pass them on.
toolPorts: []

# Such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}
# For `serve`, such as --confirm-key-change.
extraArgs: []
# For the replicas and the migration job, such as the database's CA.
extraVolumes: []
extraVolumeMounts: []

service:
  type: ClusterIP
  port: 8470
  annotations: {}

# For one worker. Bodies that wait can add each tool's max_buffered_bytes.
resources:
  requests: { cpu: 500m, memory: 256Mi }
  limits: { memory: 1Gi }

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Who may connect: agents, receiver tools, an ingress and Prometheus. By default, this namespace.
  from:
    - podSelector: {}
  # Where replicas may connect, besides DNS: the database, tools, OPA, the collector, webhooks.
  egress:
    - ports:
        - { port: 5432, protocol: TCP }
        - { port: 443, protocol: TCP }
        - { port: 4318, protocol: TCP }

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false  # the rules cover every gateway, so install them once for each Prometheus
  # Labels by which your Prometheus selects them.
  labels: {}
  # The monitor's tlsConfig, where secrets.tls is set.
  tlsConfig: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false

# For the replicas and the migration job. Make it before installing. Its API token is not mounted.
serviceAccountName: ""
# For the replicas.
podAnnotations: {}
podLabels: {}
# For the job's pod, such as to keep out a mesh's sidecar, with which it would never end.
migration:
  podAnnotations: {}
  podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
