image:
  repository: thunkd # built from deploy/Dockerfile and pushed to your registry
  tag: "" # the chart's appVersion by default
  pullSecrets: []

replicas: 2 # unless autoscaling is on
gpus: 1 # for each server; with 0 it runs on the host
resources:
  requests: {cpu: "4", memory: 16Gi}
runtimeClassName: ""
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
serviceAccountName: "" # for workload identity with the remote cache

service:
  type: ClusterIP
  port: 7070
  annotations: {}

# The chart needs TLS, and tokens or client certificates, unless `insecure` is set.
tls:
  secretName: "" # a kubernetes.io/tls secret
  clientCertificates: false # require them, signed by the secret's ca.crt
tokens:
  secretName: "" # with the key `tokens`: a line "NAME TOKEN" for each client
insecure: false

cache:
  size: 20Gi
  remoteUrl: "" # s3://bucket/prefix, gs://... or az://...
  remoteSecretName: "" # with the key `secret`: 32 bytes or more, which authenticate the entries
  credentialsSecretName: "" # its keys become environment variables, such as AWS_ACCESS_KEY_ID

bundle:
  claimName: "" # a volume that every server can mount
  path: models.bundle
  publicKeySecretName: "" # with the key `public.pem`
  noCompile: false

# A job that builds the bundle before each install and upgrade. It needs no GPU.
prebuild:
  enabled: false
  modules: modules # a directory on the bundle's volume
  targets: [sm_90]
  signingKeySecretName: "" # with the key `private.pem`
  resources:
    requests: {cpu: "8", memory: 16Gi}

# Needs an adapter, such as prometheus-adapter, that offers thunkd_queue_depth summed for each pod.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  queueDepth: 8

disruptionBudget:
  maxUnavailable: 1
drainSeconds: 30

# The first two need the Prometheus operator.
monitoring:
  serviceMonitor: false
  rules: "" # --set-file monitoring.rules=deploy/monitoring/alerts.yml
  dashboard: "" # --set-file monitoring.dashboard=deploy/monitoring/dashboard.json
  labels: {} # those by which your Prometheus selects monitors and rules

extraArgs: [] # more flags of `thunkd serve`
