{{- $scheme := ternary "HTTPS" "HTTP" (not (empty .Values.secrets.tls)) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "gateway.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gateway.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        checksum/config: {{ include (ternary "gateway.ownSections" "gateway.toml" .Values.reload) . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "gateway.pod" . | nindent 6 }}
      {{- /* After the drain: closing connections, the last signature, the lease, the last spans. */}}
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 15 }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gateway.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: gateway
          {{- include "gateway.container" . | nindent 10 }}
          args: {{ concat (list "serve") (ternary (list "--watch") list .Values.reload) .Values.extraArgs | toJson }}
          envFrom:
            - secretRef: { name: {{ quote .Values.secrets.gateway }} }
          {{- with .Values.env }}
          env:
            {{- range $name, $value := . }}
            - name: {{ quote $name }}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
            {{- end }}
          {{- end }}
          {{- /* Tools' ports work unlisted, and listing a new one would replace the pods. */}}
          ports:
            - { name: gateway, containerPort: 8470 }
          startupProbe:
            httpGet: { path: /healthz, port: gateway, scheme: {{ $scheme }} }
            periodSeconds: 2
            failureThreshold: 60
          {{- /* Not /readyz: a restart during an outage would lose answers that wait to be recorded. */}}
          livenessProbe:
            httpGet: { path: /healthz, port: gateway, scheme: {{ $scheme }} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: gateway, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          lifecycle:
            preStop:
              exec: { command: [sleep, {{ int .Values.preStopSeconds | quote }}] }
          volumeMounts:
            - { name: config, mountPath: /etc/effect-gateway, readOnly: true }
            - { name: state, mountPath: /var/lib/effect-gateway }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.secrets.tls }}
            - { name: tls, mountPath: /etc/effect-gateway-tls, readOnly: true }
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - { name: config, configMap: { name: {{ include "gateway.name" . }} } }
        - { name: state, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        {{- with .Values.secrets.tls }}
        - { name: tls, secret: { secretName: {{ quote . }}, defaultMode: 288 } }  # 0440
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
