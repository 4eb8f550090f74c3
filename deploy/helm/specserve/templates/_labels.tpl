{{- define "specserve.labels" -}}
app.kubernetes.io/name: specserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
