"""The config: its schema, its composition from recipes and overrides, and the checks on its values."""
