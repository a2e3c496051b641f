"""RL post-training of language models on Ray, Megatron-Core and SGLang."""
