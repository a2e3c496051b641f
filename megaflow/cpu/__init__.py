"""All that lets the unmodified Megatron-Core and SGLang run without a GPU."""
