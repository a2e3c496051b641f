"""The two engines: Megatron-Core trains, and SGLang samples."""
