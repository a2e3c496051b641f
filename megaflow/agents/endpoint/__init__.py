"""The HTTP endpoint through which a harness in any process calls the model."""
