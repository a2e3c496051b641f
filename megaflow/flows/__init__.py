"""The built-in flows. Each file holds one driver program, with its own checks."""
