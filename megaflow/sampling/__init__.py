"""What a sampler is told, what it is asked and what it answers, as plain data that imports no engine."""
