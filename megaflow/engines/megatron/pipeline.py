"""Messages between pipeline stages, whose shapes every stage knows beforehand.

Megatron would send each shape ahead of its tensor, and the host would have to wait for the GPU to read it.
"""

import itertools
from collections.abc import Iterator

from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig
from torch import Tensor

type Shape = list[int]


class KnownShapes(P2PCommunicator):
    """Serves one run of a schedule, over micro-batches with these numbers of tokens."""

    def __init__(self, config: TransformerConfig, lengths: list[int]) -> None:
        group = parallel_state.get_pipeline_model_parallel_group()
        super().__init__(group, config)
        parts = config.tensor_model_parallel_size if config.sequence_parallel else 1
        shapes = [[length // parts, 1, config.hidden_size] for length in lengths]
        self._activations = self._arrivals(shapes, is_end=group.rank() == 0)
        self._gradients = self._arrivals(shapes, is_end=group.rank() == group.size() - 1)

    def _arrivals(self, shapes: list[Shape], is_end: bool) -> Iterator[Shape]:
        """A group of micro-batches passes through each of a rank's chunks in turn. The model's ends get no message."""
        chunks = self.config.virtual_pipeline_model_parallel_size or 1
        for group in itertools.batched(shapes, self.config.microbatch_group_size_per_vp_stage):
            yield from group * (chunks - is_end)

    def _communicate_shapes(
        self, tensor_send_next: Tensor | None, tensor_send_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> tuple[Shape | None, Shape | None]:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None
