{{- if .Values.prebuild.enabled }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "thunkd.name" . }}-prebuild
  labels: {{- include "thunkd.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 1
  template:
    metadata:
      # Not the servers' labels, or the service would send requests here.
      labels:
        app.kubernetes.io/name: thunkd-prebuild
        app.kubernetes.io/instance: {{ .Release.Name | quote }}
    spec:
      {{- include "thunkd.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: prebuild
          {{- include "thunkd.container" . | nindent 10 }}
          args:
            - prebuild
            - {{ printf "/models/%s" .Values.prebuild.modules | quote }}
            - {{ printf "--output=/models/%s" .Values.bundle.path | quote }}
            - --cache-dir=/tmp/cache
            {{- range .Values.prebuild.targets }}
            - {{ printf "--target=%s" . | quote }}
            {{- end }}
            {{- if .Values.prebuild.signingKeySecretName }}
            - --sign=/etc/thunkd/signing-key/private.pem
            {{- end }}
          resources: {{ toJson .Values.prebuild.resources }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.prebuild.signingKeySecretName }}
            - {name: signing-key, mountPath: /etc/thunkd/signing-key, readOnly: true}
            {{- end }}
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: {{ required "prebuild needs bundle.claimName" .Values.bundle.claimName | quote }}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.prebuild.signingKeySecretName }}
        - name: signing-key
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
{{- end }}
