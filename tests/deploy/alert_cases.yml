# For `promtool test rules`. In each case one server is in trouble and a healthy one must stay quiet.
rule_files: [../../deploy/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="thunkd", instance="ill"}', values: 1 0x10}
      - {series: 'up{job="thunkd", instance="well"}', values: 1 0 1x10}
      - {series: 'up{job="node", instance="other"}', values: 0x10}
    alert_rule_test:
      - {alertname: ThunkdDown, eval_time: 2m}
      - alertname: ThunkdDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, severity: critical}
            exp_annotations: {summary: "Prometheus cannot reach ill."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_device_ready{job="thunkd", instance="ill", device="cuda:0"}', values: 0x10}
      - {series: 'thunkd_device_ready{job="thunkd", instance="well", device="cuda:0"}', values: 0 0 1x10}
    alert_rule_test:
      - {alertname: ThunkdDeviceNotReady, eval_time: 4m}
      - alertname: ThunkdDeviceNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, device: "cuda:0", severity: critical}
            exp_annotations: {summary: "cuda:0 on ill has had no worker for 5 minutes. Run thunkd doctor there."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_worker_restarts_total{job="thunkd", instance="ill", worker="compiler"}', values: 0+1x15}
      - {series: 'thunkd_worker_restarts_total{job="thunkd", instance="well", worker="compiler"}', values: 0 1x15}
    alert_rule_test:
      - {alertname: ThunkdWorkersRestarting, eval_time: 2m}
      - alertname: ThunkdWorkersRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, worker: compiler, severity: warning}
            exp_annotations: {summary: "The compiler worker on ill keeps dying. The log names the requests."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_autotune_candidates_total{job="thunkd", instance="ill", outcome="fault"}', values: 0x4 1x10}
      - {series: 'thunkd_autotune_candidates_total{job="thunkd", instance="well", outcome="timed"}', values: 0+9x15}
    alert_rule_test:
      - {alertname: ThunkdBadKernelCandidate, eval_time: 2m}
      - alertname: ThunkdBadKernelCandidate
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, outcome: fault, severity: warning}
            exp_annotations: {summary: "The autotuner on ill dropped a candidate (fault). The log names it."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_requests_total{job="thunkd", instance="ill", rpc="Launch"}', values: 0+600x30}
      - {series: 'thunkd_requests_total{job="thunkd", instance="well", rpc="Launch"}', values: 0+600x30}
      - {series: 'thunkd_request_errors_total{job="thunkd", instance="ill", rpc="Launch", error="InternalError"}', values: 0+30x30}
      - {series: 'thunkd_request_errors_total{job="thunkd", instance="well", rpc="Launch", error="InvalidArgumentError"}', values: 0+300x30}
    alert_rule_test:
      - {alertname: ThunkdServerErrors, eval_time: 4m}
      - alertname: ThunkdServerErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, severity: critical}
            exp_annotations: {summary: "ill fails more than 1% of its requests."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_requests_total{job="thunkd", instance="ill", rpc="Launch"}', values: 0+600x30}
      - {series: 'thunkd_requests_total{job="thunkd", instance="well", rpc="Launch"}', values: 0+600x30}
      - {series: 'thunkd_request_errors_total{job="thunkd", instance="ill", rpc="Launch", error="LimitError"}', values: 0+60x30}
      - {series: 'thunkd_request_errors_total{job="thunkd", instance="well", rpc="Launch", error="LimitError"}', values: 0+6x30}
    alert_rule_test:
      - {alertname: ThunkdSheddingLoad, eval_time: 9m}
      - alertname: ThunkdSheddingLoad
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, severity: warning}
            exp_annotations: {summary: "ill refuses more than 5% of its requests at a limit."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_queue_depth{job="thunkd", instance="ill", queue="compile"}', values: 50x12}
      - {series: 'thunkd_queue_depth{job="thunkd", instance="well", queue="compile"}', values: 90 90 0 90 90 90 0 90 90 90 0 90}
    alert_rule_test:
      - {alertname: ThunkdQueueBacklog, eval_time: 4m}
      - alertname: ThunkdQueueBacklog
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, queue: compile, severity: warning}
            exp_annotations: {summary: "The compile queue on ill does not drain. Add servers."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_request_seconds_bucket{job="thunkd", instance="ill", rpc="Compile", le="10"}', values: 0+5x30}
      - {series: 'thunkd_request_seconds_bucket{job="thunkd", instance="ill", rpc="Compile", le="30"}', values: 0+10x30}
      - {series: 'thunkd_request_seconds_bucket{job="thunkd", instance="ill", rpc="Compile", le="+Inf"}', values: 0+10x30}
      - {series: 'thunkd_request_seconds_bucket{job="thunkd-well", instance="well", rpc="Compile", le="10"}', values: 0+10x30}
      - {series: 'thunkd_request_seconds_bucket{job="thunkd-well", instance="well", rpc="Compile", le="30"}', values: 0+10x30}
      - {series: 'thunkd_request_seconds_bucket{job="thunkd-well", instance="well", rpc="Compile", le="+Inf"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: ThunkdSlowCompiles, eval_time: 14m}
      - alertname: ThunkdSlowCompiles
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: thunkd, severity: warning}
            exp_annotations: {summary: "One compile request in ten takes more than 10 seconds. Prebuild the modules."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_device_memory_bytes{job="thunkd", instance="ill", device="cuda:0"}', values: 99x15}
      - {series: 'thunkd_device_memory_bytes{job="thunkd", instance="well", device="cuda:0"}', values: 90x15}
      - {series: 'thunkd_device_memory_capacity_bytes{job="thunkd", instance="ill", device="cuda:0"}', values: 100x15}
      - {series: 'thunkd_device_memory_capacity_bytes{job="thunkd", instance="well", device="cuda:0"}', values: 100x15}
    alert_rule_test:
      - {alertname: ThunkdDeviceMemoryHigh, eval_time: 9m}
      - alertname: ThunkdDeviceMemoryHigh
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, device: "cuda:0", severity: warning}
            exp_annotations: {summary: "cuda:0 on ill is more than 95% full."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_cache_misses_total{job="thunkd", instance="ill"}', values: 0+20x60}
      - {series: 'thunkd_cache_hits_total{job="thunkd", instance="ill", tier="memory"}', values: 0+5x60}
      - {series: 'thunkd_cache_misses_total{job="thunkd-well", instance="well"}', values: 0+20x60}
      - {series: 'thunkd_cache_hits_total{job="thunkd-well", instance="well", tier="memory"}', values: 0+90x60}
    alert_rule_test:
      - {alertname: ThunkdCacheMissing, eval_time: 30m}
      - alertname: ThunkdCacheMissing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: thunkd, severity: info}
            exp_annotations: {summary: "Most modules are compiled anew. The cache is too small, or clients vary their shapes."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_cache_events_total{job="thunkd", instance="ill", tier="remote", event="error"}', values: 0+4x30}
      - {series: 'thunkd_cache_events_total{job="thunkd", instance="well", tier="remote", event="error"}', values: 0 1x30}
    alert_rule_test:
      - {alertname: ThunkdCacheFailing, eval_time: 14m}
      - alertname: ThunkdCacheFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, tier: remote, event: error, severity: warning}
            exp_annotations: {summary: "ill cannot use its remote cache, and compiles instead."}

  - interval: 1m
    input_series:
      - {series: 'thunkd_cache_events_total{job="thunkd", instance="ill", tier="disk", event="damaged"}', values: 0 0 0 1x10}
      - {series: 'thunkd_cache_events_total{job="thunkd", instance="well", tier="disk", event="evicted"}', values: 0+9x10}
    alert_rule_test:
      - {alertname: ThunkdCacheEntryRejected, eval_time: 2m}
      - alertname: ThunkdCacheEntryRejected
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: thunkd, instance: ill, tier: disk, event: damaged, severity: warning}
            exp_annotations: {summary: "ill rejected a disk cache entry as corrupt, or as written with another secret."}
