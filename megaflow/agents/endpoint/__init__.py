"""The HTTP endpoint through which a harness or a reward function in any process calls a model."""
