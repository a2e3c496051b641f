"""What a flow learns from: the rows that it draws, and the responses that are sampled for them."""
