{{- /* `helm upgrade --reuse-values` does not bring a value that the installed release lacks. */}}
{{- with .Values.monitoring }}
{{- $labels := default dict .labels }}
{{- if .serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: kube-pbs
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: operator}
  endpoints:
    - {port: tunnel, path: /metrics, interval: 30s}
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kube-pbs
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  {{- $.Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kube-pbs-grafana
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson (merge (dict) $labels (dict "grafana_dashboard" "1")) }}
data:
  kube-pbs.json: {{ $.Files.Get "monitoring/grafana.json" | toJson }}
{{- end }}
{{- end }}
