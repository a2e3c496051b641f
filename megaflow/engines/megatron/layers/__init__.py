"""The modules that take their places in Megatron's layer, where its own cannot follow a pack or a family."""
