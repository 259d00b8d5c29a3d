{{- define "thunkd.name" -}}
{{ contains "thunkd" .Release.Name | ternary .Release.Name (printf "%s-thunkd" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "thunkd.selector" -}}
app.kubernetes.io/name: thunkd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "thunkd.labels" -}}
{{ include "thunkd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What the server's pod and the prebuild job's have in common. */}}
{{- define "thunkd.pod" -}}
automountServiceAccountToken: false
{{- /* A service named thunkd would set THUNKD_* variables, which the server reads as settings. */}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "thunkd.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
