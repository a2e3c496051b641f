"""The FLOPs that a model needs."""

from megaflow.models.spec import ModelSpec


def forward_flops(spec: ModelSpec, prompt: float, responses: list[float], trained: float) -> float:
    """Count a forward pass over responses that share a prompt, with the head at `trained` positions."""
    read = [length - 1 for length in responses]  # the last token predicts nothing
    attended = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in read)
    body = spec.layers * (2 * spec.weights_a_token_meets * (prompt + sum(read)) + 4 * spec.query_size * attended)
    return body + 2 * spec.hidden * (spec.vocab if spec.head == "language" else 1) * trained
