"""The built-in flows, one a file."""
