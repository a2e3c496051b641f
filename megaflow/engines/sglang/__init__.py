"""The SGLang engine: token ids in and out, and weights loaded inside its schedulers."""
