"""Metrics, thresholds and the promotion gate."""
