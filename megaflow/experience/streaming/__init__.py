"""Sampling that runs ahead of the steps, under `algorithm.max_staleness`."""
