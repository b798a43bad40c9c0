{{- $name := printf "%s-migrate" (include "gateway.name" .) -}}
# A hook runs before the release's own ConfigMap exists, so the job has one of its own.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  gateway.toml: |
    [server]
    database_url = "${DATABASE_URL}"
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "gateway.release" . | nindent 8 }}
        app.kubernetes.io/component: migration
        {{- with .Values.migration.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ toJson .Values.migration.podAnnotations }}
    spec:
      {{- include "gateway.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          {{- include "gateway.container" . | nindent 10 }}
          args:
            - migrate
            {{- with .Values.database.gatewayRole }}
            - {{ printf "--gateway-role=%s" . | quote }}
            {{- end }}
            {{- with .Values.database.toolsRole }}
            - {{ printf "--tools-role=%s" . | quote }}
            {{- end }}
          env:
            - name: DATABASE_URL
              valueFrom:
                secretKeyRef: { name: {{ quote .Values.secrets.owner }}, key: DATABASE_URL }
          volumeMounts:
            - { name: config, mountPath: /etc/effect-gateway, readOnly: true }
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - { name: config, configMap: { name: {{ $name }} } }
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
