groups:
  - name: thunkd
    rules:
      - alert: ThunkdDown
        expr: up{job=~".*thunkd.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot reach {{ $labels.instance }}."

      - alert: ThunkdDeviceNotReady
        expr: thunkd_device_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has had no worker for 5 minutes. Run thunkd doctor there."

      - alert: ThunkdWorkersRestarting
        expr: increase(thunkd_worker_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.worker }} worker on {{ $labels.instance }} keeps dying. The log names the requests."

      - alert: ThunkdBadKernelCandidate
        expr: increase(thunkd_autotune_candidates_total{outcome=~"mismatch|overrun|fault|timeout"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The autotuner on {{ $labels.instance }} dropped a candidate ({{ $labels.outcome }}). The log names it."

      # Client errors are excluded.
      - alert: ThunkdServerErrors
        expr: |
          sum by (job, instance) (rate(thunkd_request_errors_total{error=~"InternalError|DeviceLostError|CorruptExecutableError"}[5m]))
            / sum by (job, instance) (rate(thunkd_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails more than 1% of its requests."

      - alert: ThunkdSheddingLoad
        expr: |
          sum by (job, instance) (rate(thunkd_request_errors_total{error="LimitError"}[5m]))
            / sum by (job, instance) (rate(thunkd_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses more than 5% of its requests at a limit."

      - alert: ThunkdQueueBacklog
        expr: min_over_time(thunkd_queue_depth[5m]) > 32
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.queue }} queue on {{ $labels.instance }} does not drain. Add servers."

      - alert: ThunkdSlowCompiles
        expr: histogram_quantile(0.9, sum by (job, le) (rate(thunkd_request_seconds_bucket{rpc="Compile"}[10m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One compile request in ten takes more than 10 seconds. Prebuild the modules."

      - alert: ThunkdDeviceMemoryHigh
        expr: thunkd_device_memory_bytes / thunkd_device_memory_capacity_bytes > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is more than 95% full."

      - alert: ThunkdCacheMissing
        expr: |
          sum by (job) (increase(thunkd_cache_misses_total[30m]))
            > sum by (job) (increase(thunkd_cache_hits_total[30m])) + 100
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Most modules are compiled anew. The cache is too small, or clients vary their shapes."

      - alert: ThunkdCacheFailing
        expr: increase(thunkd_cache_events_total{event="error"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its {{ $labels.tier }} cache, and compiles instead."

      - alert: ThunkdCacheEntryRejected
        expr: increase(thunkd_cache_events_total{event="damaged"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected a {{ $labels.tier }} cache entry as corrupt, or as written with another secret."
