"""What `taskq alerts` prints: Prometheus rules and a Grafana dashboard."""
