name: onward

services:
  onward:
    image: onward:cpu
    build:
      context: ..
      dockerfile: deploy/cpu.Dockerfile
    pull_policy: build
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}", --drain-seconds, "60"]
    stop_grace_period: 70s
    environment:
      ONWARD_API_KEY: ${ONWARD_API_KEY:?choose the key that clients must send}
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - models:/cache/models
      - kernels:/cache/kernels
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the admin of Grafana}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/onward.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/onward.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/onward.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/onward.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  models:
  kernels:
  prometheus:
  grafana:
