apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "thunkd.name" . }}
  labels: {{- include "thunkd.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "thunkd.selector" . | nindent 6 }}
