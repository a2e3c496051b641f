"""Read the tool calls in a model's turn, in a syntax that is learned from the chat template."""
