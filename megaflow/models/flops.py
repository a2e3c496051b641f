"""The FLOPs that a model needs."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from megaflow.models.architecture import LayerSpec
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
        body = 2 * _weights_a_token_meets(spec) * self.tokens
        body += sum(self._mixing_flops(spec, layer) for layer in spec.layer_specs)
        return body + 2 * spec.hidden * (spec.vocab if spec.head == "language" else 1) * self.trained

    def _mixing_flops(self, spec: ModelSpec, layer: LayerSpec) -> float:
        if spec.delta and layer.mixer == "delta":  # a token reads the state for its key and its query, and writes it
            return 3 * 2 * spec.delta.state_size * self.tokens
        pairs = self.attended if layer.window is None else min(self.attended, layer.window * self.tokens)
        return _flops_a_pair(spec) * pairs


def _weights_a_token_meets(spec: ModelSpec) -> int:
    """Count the elements of all layers' matrices by which a token is multiplied."""
    return sum(
        math.prod(spec.shape(kind)) * spec.copies(kind) * (spec.experts_per_token if kind.in_expert else 1)
        for kind in spec.kinds
        if kind.in_layer and len(kind.shape) == 2
    )


def training_passes(spec: ModelSpec) -> int:
    """Return an update's FLOPs over a forward pass's. Frozen weights need no gradient, and adapters are small."""
    return 2 if spec.lora else 3


def pair_cost(spec: ModelSpec) -> float:
    """Return the FLOPs for one pair of a query and a key, over those for one token. Windows count for nothing."""
    token = Work(tokens=1).flops(spec)
    whole_layers = [layer for layer in spec.layer_specs if layer.mixer != "delta" and layer.window is None]
    return len(whole_layers) * _flops_a_pair(spec) / token


def _flops_a_pair(spec: ModelSpec) -> int:
    return 2 * (spec.query_size + (spec.latent.value_size if spec.latent else spec.query_size))


def forward_flops(spec: ModelSpec, prompt: float, responses: list[float], trained: float) -> float:
    """Count a forward pass over responses that share a prompt, with the head at `trained` positions."""
    read = [length - 1 for length in responses]  # the last token predicts nothing
    attended = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in read)
    return Work(prompt + sum(read), attended, trained).flops(spec)
