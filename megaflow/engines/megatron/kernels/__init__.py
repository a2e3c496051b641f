"""The operations that a GPU runs fused. Each has a plain twin in PyTorch, which a CPU runs and `check` holds it to."""
