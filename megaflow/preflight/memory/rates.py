"""Estimate how long a model's layers keep an H100 and its host busy. docs/planning.md says how each rate was found."""

from typing import NamedTuple

from megaflow.models.flops import Work, training_passes
from megaflow.models.spec import ModelSpec
from megaflow.preflight.memory.budget import kept_per_token
from megaflow.weights.layout import TrainLayout

# Measured on one H100 SXM of 80 GB, on a host with 16 cores.
PRODUCT_FLOPS = 700e12  # of large products in bf16
ATTENTION_FLOPS = 490e12  # of FlashAttention-4, with the backward pass counted as two forward ones
# The small kernels of one forward pass move this many times the bytes that a layer keeps for its backward pass.
ACTIVATION_TRAFFIC = 1.5
OPTIMIZER_PARAMETERS_A_SECOND = 44e9  # for clipping and AdamW
PINNED_BYTES_A_SECOND = 48e9
SYNC_BYTES_A_SECOND = 31e9  # that one of SGLang's ranks takes in from a trainer on its own card
SCHEDULER_S_A_TOKEN = 33e-6  # each of SGLang's schedulers is one Python thread

# The card's data sheet has 3.35e12.
MEMORY_BYTES_A_SECOND = 3e12

# Guesses. The first two are bytes a second for each rank.
WITHIN_A_NODE = 300e9
BETWEEN_NODES = 40e9
HOST_UPDATES_A_SECOND = 0.5e9  # parameters for each rank, with their copies there and back
# The host's time for a layer's forward and backward pass, whatever the number of tokens.
DENSE_LAYER_S = 0.003
EXPERTS_LAYER_S = 0.007
DELTA_NET_S = 0.009  # on top of either
DECODE_LAYER_S = 40e-6  # the least that a layer's dozen kernels take on the GPU, however small they are
BF16_BYTES = 2
LOGIT_BYTES = 4


def sending_s(size: float, ranks: int, span: int, node_size: int) -> float:
    """Return the time to exchange so many bytes among some ranks, which lie within `span` neighbours."""
    rate = WITHIN_A_NODE if span <= node_size else BETWEEN_NODES
    return size * (ranks - 1) / ranks / rate


def host_seconds(spec: ModelSpec) -> float:
    """Return the time that launching all layers' kernels takes, for one micro-batch, forward and backward."""
    delta_nets = sum(layer.mixer == "delta" for layer in spec.layer_specs)
    layer_s = EXPERTS_LAYER_S if spec.experts else DENSE_LAYER_S
    return spec.layers * layer_s + delta_nets * DELTA_NET_S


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
    products_s = size.products / (layout.tp * PRODUCT_FLOPS)
    attention_s = size.attention / (layout.tp * ATTENTION_FLOPS)
    kept = sum(kept_per_token(spec, layer, layout, spec.hidden / layout.tp) for layer in spec.layer_specs)
    small_kernels_s = ACTIVATION_TRAFFIC * kept * BF16_BYTES * size.tokens / MEMORY_BYTES_A_SECOND
    forward_s = products_s + attention_s + small_kernels_s
    backward_s = (training_passes(spec) - 1) * products_s + 2 * (attention_s + small_kernels_s)
    return forward_s, backward_s


def least_tokens(spec: ModelSpec, layout: TrainLayout) -> float:
    """Return the size of a micro-batch below which the GPU waits for the host."""
    return host_seconds(spec) / token_s(spec, layout)


def token_s(spec: ModelSpec, layout: TrainLayout) -> float:
    """Return a token's time in all layers. Attention and the head would only add to it."""
    return sum(layers_s(spec, layout, PassSize.of(spec, Work(tokens=1))))
