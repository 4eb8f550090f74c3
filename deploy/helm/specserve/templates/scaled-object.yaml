{{- if .Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "specserve.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ .Release.Name }}
  {{- /* Without a pod there is no queue to measure. */}}
  minReplicaCount: {{ max 1 .Values.keda.minReplicas }}
  maxReplicaCount: {{ .Values.keda.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ .Values.keda.prometheus | quote }}
        query: sum(vllm:num_requests_waiting{namespace="{{ .Release.Namespace }}", service="{{ .Release.Name }}"})
        threshold: {{ .Values.keda.waitingPerReplica | quote }}
{{- end }}
