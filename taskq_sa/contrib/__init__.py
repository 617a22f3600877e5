"""Glue for other tools: Flask, Alembic, Prometheus and Grafana."""
