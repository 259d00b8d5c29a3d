{{- $values := .Values }}
{{- if not (or $values.insecure (and $values.tls.secretName (or $values.tokens.secretName $values.tls.clientCertificates))) }}
{{- fail "set tls.secretName, and tokens.secretName or tls.clientCertificates; or set insecure=true to serve anyone who can reach the pods" }}
{{- end }}
{{- if and $values.cache.remoteUrl (not $values.cache.remoteSecretName) }}
{{- fail "cache.remoteUrl needs cache.remoteSecretName, the secret that authenticates its entries" }}
{{- end }}
{{- $secrets := dict "tls" $values.tls.secretName "tokens" $values.tokens.secretName "remote-cache" $values.cache.remoteSecretName "bundle-key" $values.bundle.publicKeySecretName }}
{{- $resources := deepCopy $values.resources }}
{{- if $values.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $values.gpus)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "thunkd.name" . }}
  labels: {{- include "thunkd.labels" . | nindent 4 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    # No surge, so that a rollout needs no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "thunkd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "thunkd.labels" . | nindent 8 }}
      {{- if $values.prebuild.enabled }}
      annotations:
        # Each upgrade builds the bundle again, and a server reads it only as it starts.
        thunkd/revision: {{ .Release.Revision | quote }}
      {{- end }}
    spec:
      {{- include "thunkd.pod" . | nindent 6 }}
      {{- with $values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with $values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      terminationGracePeriodSeconds: {{ add $values.drainSeconds 20 }}
      containers:
        - name: thunkd
          {{- include "thunkd.container" . | nindent 10 }}
          args:
            - serve
            - --listen=0.0.0.0:7070
            - --metrics-listen=0.0.0.0:7071
            - --cache-dir=/var/cache/thunkd
            - --cache-size={{ $values.cache.size }}
            - --drain-timeout={{ $values.drainSeconds }}
            {{- if $values.insecure }}
            - --insecure
            {{- end }}
            {{- if $values.tls.secretName }}
            - --tls-cert=/etc/thunkd/tls/tls.crt
            - --tls-key=/etc/thunkd/tls/tls.key
            {{- end }}
            {{- if $values.tls.clientCertificates }}
            - --tls-client-ca=/etc/thunkd/tls/ca.crt
            {{- end }}
            {{- if $values.tokens.secretName }}
            - --tokens-file=/etc/thunkd/tokens/tokens
            {{- end }}
            {{- with $values.cache.remoteUrl }}
            - {{ printf "--remote-cache=%s" . | quote }}
            - --remote-cache-secret-file=/etc/thunkd/remote-cache/secret
            {{- end }}
            {{- if $values.bundle.claimName }}
            - {{ printf "--bundle=/models/%s" $values.bundle.path | quote }}
            {{- end }}
            {{- if $values.bundle.publicKeySecretName }}
            - --bundle-key=/etc/thunkd/bundle-key/public.pem
            {{- end }}
            {{- if $values.bundle.noCompile }}
            - --no-compile
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $values.cache.credentialsSecretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: metrics, containerPort: 7071}
          resources: {{ toJson $resources }}
          # Ten minutes to load and warm the bundle.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Time for the service to stop sending new connections here before the server drains.
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/thunkd}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            {{- if $values.bundle.claimName }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /etc/thunkd/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
        {{- with $values.bundle.claimName }}
        - name: models
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
