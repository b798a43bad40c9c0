apiVersion: v1
kind: Service
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "gateway.selector" . | nindent 4 }}
  ports:
    - name: gateway
      port: {{ int .Values.service.port }}
      targetPort: gateway
      appProtocol: {{ ternary "https" "http" (not (empty .Values.secrets.tls)) }}
    {{- range .Values.toolPorts }}
    {{- if not (regexMatch (printf `(?m)^[^#\n]*listen\s*=\s*["'](0\.0\.0\.0|\[::\]):%d["']` (int .)) $.Values.config) }}
    {{- fail (printf "toolPorts has %d, so a tool in config needs listen = \"0.0.0.0:%d\"." (int .) (int .)) }}
    {{- else if has (int .) (list 8470 (int $.Values.service.port)) }}
    {{- fail (printf "toolPorts has %d, which is the gateway's own port." (int .)) }}
    {{- end }}
    - name: tool-{{ int . }}
      port: {{ int . }}
      targetPort: {{ int . }}
      appProtocol: {{ ternary "https" "http" (not (empty $.Values.secrets.tls)) }}
    {{- end }}
