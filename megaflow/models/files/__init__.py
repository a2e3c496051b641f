"""The tensors in a Hugging Face folder: reading them, dequantising them, and how they hold the weights."""
