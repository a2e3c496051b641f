"""The commands that work on files and train nothing: `generate`, `eval` and `convert`."""
