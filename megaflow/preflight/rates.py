"""The rates from which a plan estimates times. docs/planning.md says how each was obtained."""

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


def sending_s(size: float, ranks: int, span: int, node_size: int) -> float:
    """Return the time to exchange so many bytes among some ranks, which lie within `span` neighbours."""
    rate = WITHIN_A_NODE if span <= node_size else BETWEEN_NODES
    return size * (ranks - 1) / ranks / rate
