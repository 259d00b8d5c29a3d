apiVersion: v1
kind: Service
metadata:
  name: {{ include "thunkd.name" . }}
  labels: {{- include "thunkd.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "thunkd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc}
---
# Apart from the service above, so that a load balancer never exposes the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "thunkd.name" . }}-metrics
  labels: {{- include "thunkd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "thunkd.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 7071, targetPort: metrics}
