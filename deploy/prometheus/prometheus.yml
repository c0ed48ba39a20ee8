# Paths are from this file's folder. Copy tenure-cluster/clients/viewer there, and name your nodes.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each cluster, with a name that starts with "tenure".
  - job_name: tenure
    scheme: https
    tls_config:
      ca_file: viewer/ca.crt
    authorization:
      credentials_file: viewer/secret
    static_configs:
      - targets: ["tenure-1:7420", "tenure-2:7420", "tenure-3:7420"]
