apiVersion: 1
providers:
  - name: onward
    type: file
    options:
      path: /etc/grafana/dashboards
