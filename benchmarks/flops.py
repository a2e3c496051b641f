"""The FLOPs that a dense model needs for responses to shared prompts."""

from megaflow.weights.spec import ModelSpec


def forward_flops(spec: ModelSpec, prompts: int, prompt: float, samples: int, response: float) -> float:
    """With each prompt once, and the vocabulary only where a token is sampled. A backward pass is twice this."""
    layer = spec.hidden * (2 * spec.query_size + 2 * spec.key_value_size + 3 * spec.ffn)
    tokens, attended = prompt + samples * (response - 1), prompt**2 / 2 + samples * response * (prompt + response / 2)
    body = spec.layers * (2 * layer * tokens + 4 * spec.query_size * attended)
    return prompts * (body + 2 * spec.hidden * spec.vocab * samples * response)
