"""`megaflow convert`. Every source is first described as unread Hugging Face tensors, then checked, then streamed."""
