"""LoRA as plain data: which modules have adapters, their files in PEFT's format, and the base that they belong to."""
