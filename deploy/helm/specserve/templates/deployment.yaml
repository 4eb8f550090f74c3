apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "specserve.labels" . | nindent 4 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "specserve.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "specserve.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ toYaml .Values.config | sha256sum | quote }}
    spec:
      terminationGracePeriodSeconds: {{ add (get .Values.config "shutdown-timeout" | default 10) 15 }}
      # A service named specserve would otherwise fill the environment with SPECSERVE_ variables.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: specserve
          image: {{ .Values.image | quote }}
          args: [serve, --config, /etc/specserve/serve.yaml, --host, 0.0.0.0, --port, "8000", --public-metrics
            {{- if .Values.tlsSecret }}, --ssl-certfile, /etc/tls/tls.crt, --ssl-keyfile, /etc/tls/tls.key{{ end }}]
          {{- if or .Values.apiKeySecret .Values.hfTokenSecret }}
          env:
            {{- with .Values.apiKeySecret }}
            - name: SPECSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: api-key}
            {{- end }}
            {{- with .Values.hfTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.hfTokenKey }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          resources: {{ toJson .Values.resources }}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ include "specserve.scheme" . }}}
            periodSeconds: 5
            failureThreshold: {{ max 1 (div .Values.startupSeconds 5) }}
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ include "specserve.scheme" . }}}
            periodSeconds: 2
          # /health fails while the server replaces its engine, and a restart then would lose the open streams.
          # The server exits by itself if it cannot recover.
          livenessProbe:
            httpGet: {path: /dashboard, port: http, scheme: {{ include "specserve.scheme" . }}}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until the service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: config, mountPath: /etc/specserve}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.shmSize }}}
        - name: config
          configMap: {name: {{ .Release.Name }}}
        - name: cache
          {{- if .Values.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote .Values.cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
