{{/* HTTP or HTTPS. The config may spell a setting with dashes or with underscores. */}}
{{- define "specserve.scheme" -}}
{{- $config := .Values.config -}}
{{- if eq (toString (or (get $config "ssl-cert-reqs") (get $config "ssl_cert_reqs"))) "2" -}}
{{- fail "config.ssl-cert-reqs cannot be 2, because Kubernetes' probes have no client certificate. Check client certificates at an ingress." -}}
{{- end -}}
{{- if or .Values.tlsSecret (get $config "ssl-certfile") (get $config "ssl_certfile") }}HTTPS{{ else }}HTTP{{ end -}}
{{- end }}
