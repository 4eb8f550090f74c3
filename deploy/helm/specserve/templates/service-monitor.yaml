{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "specserve.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "specserve.labels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- if eq (include "specserve.scheme" .) "HTTPS" }}
      scheme: https
      # Prometheus connects to each pod's address, which no certificate names. It sends no key.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}
