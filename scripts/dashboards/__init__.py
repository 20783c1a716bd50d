"""Writes the Grafana dashboards of helm/tidemark, and checks them against Grafana's schema."""
