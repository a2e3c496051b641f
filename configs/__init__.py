"""Recipes and config groups. This folder is installed as `megaflow.configs`."""
