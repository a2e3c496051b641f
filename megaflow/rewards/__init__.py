"""Scoring of responses: built-in scorers, users' functions and managers, and the pool of workers that calls them."""
