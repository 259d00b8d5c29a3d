{{- $labels := merge (include "thunkd.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "thunkd.name" . }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "thunkd.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: 15s}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "thunkd.name" . }}
  labels: {{ toJson $labels }}
spec: {{- .Values.monitoring.rules | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "thunkd.name" . }}-dashboard
  labels:
    {{- include "thunkd.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  thunkd.json: {{ quote .Values.monitoring.dashboard }}
{{- end }}
