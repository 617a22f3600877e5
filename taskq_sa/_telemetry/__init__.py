"""Metrics and traces, through whichever OpenTelemetry providers the application has."""
