"""Metrics, and the console and files that they go to."""
