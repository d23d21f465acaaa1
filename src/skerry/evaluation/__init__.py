"""Metrics, predictive distributions, bootstrap verdicts and feature importance."""
