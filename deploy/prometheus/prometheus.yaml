# Scrapes a daemon on the same machine. For other nodes, start each daemon with
# --metrics-address NODE_IP:10270 and list it here. The rules and the dashboard expect this job name.
rule_files:
  - rules.yaml
scrape_configs:
  - job_name: corelet
    scrape_interval: 30s
    static_configs:
      - targets: ["127.0.0.1:10270"]
