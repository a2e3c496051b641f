"""Packs' segments, from lengths alone."""

import numpy as np

from megaflow.engines.megatron.packing import Segment


def apart(*lengths):
    """Sequences that share nothing."""
    ends = np.cumsum(lengths)
    return [Segment(np.arange(end - length, end), length) for end, length in zip(ends, lengths, strict=True)]


def branches(prompt, responses):
    """A prompt with its first response, and a branch for each of the others."""
    first, *others = apart(prompt + responses[0], *responses[1:])
    return [first, *(Segment(np.r_[0:prompt, other.path], other.length) for other in others)]


# Few and many sequences, under and over a tile, with prefixes that are copied and with those that are not.
ALL_LENGTHS = [
    apart(1),
    apart(3, 100),
    apart(20000),
    apart(*[30] * 256),
    apart(*[30] * 257),
    branches(256, [768] * 8),
    branches(4000, [20] * 64),
    branches(1000, [2] * 400),
]
