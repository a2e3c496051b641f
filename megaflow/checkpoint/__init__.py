"""Checkpoints: atomic saves, resuming, retention and conversion."""
