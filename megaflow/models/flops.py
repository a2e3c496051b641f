"""The FLOPs that a model needs."""

from collections.abc import Iterable
from typing import NamedTuple

from megaflow.models.spec import ModelSpec


class Work(NamedTuple):
    """The size of a forward pass, whatever the model."""

    tokens: float = 0
    attended: float = 0  # pairs of a query and a key
    trained: float = 0  # positions that reach the head

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip(*parts, strict=True)))

    def flops(self, spec: ModelSpec) -> float:
        body = spec.layers * (2 * spec.weights_a_token_meets * self.tokens + 4 * spec.query_size * self.attended)
        return body + 2 * spec.hidden * (spec.vocab if spec.head == "language" else 1) * self.trained


def forward_flops(spec: ModelSpec, prompt: float, responses: list[float], trained: float) -> float:
    """Count a forward pass over responses that share a prompt, with the head at `trained` positions."""
    read = [length - 1 for length in responses]  # the last token predicts nothing
    attended = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in read)
    return Work(prompt + sum(read), attended, trained).flops(spec)
