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
