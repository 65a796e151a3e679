"""Telemetry: Prometheus metrics, and the decision log on stdout or OTLP. Unlike records, telemetry may be lossy."""
