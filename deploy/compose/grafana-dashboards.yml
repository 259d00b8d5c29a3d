apiVersion: 1
providers:
  - name: thunkd
    type: file
    options:
      path: /etc/grafana/dashboards
