{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gateway.name" . }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "gateway.release" . | nindent 6 }}
  endpoints:
    - port: gateway
      path: /metrics
      interval: 15s
      authorization:
        credentials: { name: {{ quote .Values.secrets.gateway }}, key: METRICS_TOKEN }
      {{- if .Values.secrets.tls }}
      scheme: https
      tlsConfig: {{ toJson .Values.monitoring.tlsConfig }}
      {{- end }}
      # The rules take one job for one gateway, so the same name in two namespaces must differ.
      relabelings:
        - targetLabel: job
          replacement: {{ printf "%s/%s" .Release.Namespace (include "gateway.name" .) | quote }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gateway.name" . }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gateway.name" . }}-dashboard
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  effect-gateway.json: | {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
