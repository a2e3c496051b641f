"""The built-in scorers: find a response's final answer, and decide whether it is the truth."""
