"""Estimate how long a model's layers keep an H100 busy, and its host."""

from typing import NamedTuple

from megaflow.models.flops import Work, training_passes
from megaflow.models.spec import ModelSpec
from megaflow.preflight import rates
from megaflow.preflight.memory import kept_per_token
from megaflow.weights.layout import TrainLayout

BF16_BYTES = 2
LOGIT_BYTES = 4


def host_seconds(spec: ModelSpec) -> float:
    """Return the time that launching all layers' kernels takes, for one micro-batch, forward and backward."""
    delta_nets = sum(layer.mixer == "delta" for layer in spec.layer_specs)
    layer_s = rates.EXPERTS_LAYER_S if spec.experts else rates.DENSE_LAYER_S
    return spec.layers * layer_s + delta_nets * rates.DELTA_NET_S


class PassSize(NamedTuple):
    """A forward pass's tokens, and its FLOPs by the rate at which they run."""

    tokens: float
    products: float  # of the layers
    attention: float
    head: float

    @classmethod
    def of(cls, spec: ModelSpec, work: Work) -> "PassSize":
        products = Work(tokens=work.tokens).flops(spec)
        attention = Work(work.tokens, work.attended).flops(spec) - products
        return cls(work.tokens, products, attention, Work(trained=work.trained).flops(spec))


def layers_s(spec: ModelSpec, layout: TrainLayout, size: PassSize) -> tuple[float, float]:
    """Return one rank's time for all layers, forward and then backward, without the head, adapters or exchanges."""
    products_s = size.products / (layout.tp * rates.PRODUCT_FLOPS)
    attention_s = size.attention / (layout.tp * rates.ATTENTION_FLOPS)
    kept = sum(kept_per_token(spec, layer, layout, spec.hidden / layout.tp) for layer in spec.layer_specs)
    small_kernels_s = rates.ACTIVATION_TRAFFIC * kept * BF16_BYTES * size.tokens / rates.MEMORY_BYTES_A_SECOND
    forward_s = products_s + attention_s + small_kernels_s
    backward_s = (training_passes(spec) - 1) * products_s + 2 * (attention_s + small_kernels_s)
    return forward_s, backward_s


def least_tokens(spec: ModelSpec, layout: TrainLayout) -> float:
    """Return the size of a micro-batch below which the GPU waits for the host."""
    return host_seconds(spec) / token_s(spec, layout)


def token_s(spec: ModelSpec, layout: TrainLayout) -> float:
    """Return a token's time in all layers. Attention and the head would only add to it."""
    return sum(layers_s(spec, layout, PassSize.of(spec, Work(tokens=1))))
