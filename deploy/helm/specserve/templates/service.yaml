apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "specserve.labels" . | nindent 4 }}
spec:
  selector: {{- include "specserve.labels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
