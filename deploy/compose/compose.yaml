# One server with Prometheus and Grafana. It needs the four files under `secrets`; docs/operations.md makes them.
# For GPUs: docker compose -f compose.yaml -f gpu.yaml up
name: thunkd

services:
  thunkd:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    image: thunkd
    command:
      - serve
      - --tls-cert=/run/secrets/tls.crt
      - --tls-key=/run/secrets/tls.key
      - --tokens-file=/run/secrets/tokens
    ports: ["${THUNKD_PUBLISH:-127.0.0.1}:7070:7070"]
    secrets: [tls.crt, tls.key, tokens]
    volumes: ["cache:/var/cache/thunkd"]
    shm_size: 4gb
    init: true
    stop_grace_period: 45s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    secrets: [grafana-password]
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/thunkd.yml:ro
      - ../monitoring/dashboard.json:/etc/grafana/dashboards/thunkd.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  tls.crt: {file: secrets/tls.crt}
  tls.key: {file: secrets/tls.key}
  tokens: {file: secrets/tokens}
  grafana-password: {file: secrets/grafana-password}

volumes:
  cache:
  prometheus:
  grafana:
