apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "specserve.labels" . | nindent 4 }}
data:
  serve.yaml: {{ toYaml .Values.config | quote }}
