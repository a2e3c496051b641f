"""The model families, and the Hugging Face folders that hold their configs, weights and tokenizers."""
