global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: effect-gateway
    authorization:
      credentials_file: /run/secrets/metrics_token
    static_configs:
      - targets: ["gateway-1:8470", "gateway-2:8470"]
