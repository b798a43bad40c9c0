apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
data:
  gateway.toml: | {{- include "gateway.toml" . | nindent 4 }}
