{{- define "gateway.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "gateway.release" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gateway.selector" -}}
{{ include "gateway.release" . }}
app.kubernetes.io/component: replica
{{- end }}

{{- define "gateway.labels" -}}
{{ include "gateway.release" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gateway.toml" -}}
{{ include "gateway.ownSections" . }}

{{ .Values.config }}
{{- end }}

{{/* They hold every setting that takes a restart. */}}
{{- define "gateway.ownSections" -}}
[server]
{{- with .Values.name }}
name = {{ toJson . }}
{{- end }}
listen = "0.0.0.0:8470"
database_url = "${DATABASE_URL}"
{{- if .Values.database.toolsRole }}
sql_tools_database_url = "${TOOLS_DATABASE_URL}"
{{- else if regexMatch `(?m)^[^#\n]*kind\s*=\s*["']sql["']` .Values.config }}
{{- fail "SQL tools need database.toolsRole, and TOOLS_DATABASE_URL in the replicas' secret." }}
{{- end }}
state_dir = "/var/lib/effect-gateway"
workers = {{ int .Values.workers }}
drain_seconds = {{ int .Values.drainSeconds }}
{{- if .Values.secrets.tls }}
tls_cert_file = "/etc/effect-gateway-tls/tls.crt"
tls_key_file = "/etc/effect-gateway-tls/tls.key"
{{- end }}
{{- range $key, $value := .Values.server }}
{{ $key }} = {{ toJson $value }}
{{- end }}

[receipts]
signing_key = "${CHECKPOINT_KEY}"

[tickets]
signing_key = "${TICKET_KEY}"

[telemetry]
metrics_token = "${METRICS_TOKEN}"
{{- range $key, $value := .Values.telemetry }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{/* What the replicas' pods and the migration's have in common. */}}
{{- define "gateway.pod" -}}
automountServiceAccountToken: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "gateway.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
resources: {{ toJson .Values.resources }}
{{- end }}
