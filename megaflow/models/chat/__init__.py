"""From a conversation to token ids, through the model's chat template, with a proof that nothing went astray."""
