"""Scoring of responses: the built-in scorers and the call of a reward function."""
