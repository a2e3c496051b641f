"""What our own mixers need of tensor parallelism: Megatron's linear layers, and parameters divided by heads."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import TransformerConfig
from torch import Tensor


def column_linear(config: TransformerConfig, inputs: int, outputs: int) -> torch.nn.Module:
    """Return a layer from whole inputs to this rank's heads. Under sequence parallelism it gathers the tokens."""
    return tensor_parallel.ColumnParallelLinear(
        inputs, outputs, config=config, init_method=config.init_method, bias=False
    )


def row_linear(config: TransformerConfig, inputs: int, outputs: int) -> torch.nn.Module:
    """Return a layer from this rank's heads to whole outputs. Under sequence parallelism it scatters the tokens."""
    options = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}
    return tensor_parallel.RowParallelLinear(inputs, outputs, config=config, init_method=config.init_method, **options)


def divided_parameter(config: TransformerConfig, rows: int, *others: int) -> torch.nn.Parameter:
    """Return this rank's rows of a parameter, marked so that the gradient's norm counts every rank's."""
    parameter = torch.nn.Parameter(torch.empty(rows // config.tensor_model_parallel_size, *others))
    tensor_parallel.set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
    return parameter


def checkpoint_entry(
    key: str, parameter: Tensor, outer_offsets: tuple[Any, ...], sections: list[int] | None = None
) -> ShardedTensorFactory:
    """Describe a parameter that holds this rank's rows of each section in turn, with these numbers of rows.

    The checkpoint has each section whole, as a single rank would.
    """
    pieces = partial(_pieces, outer_offsets=outer_offsets, sections=sections or [len(parameter)])
    replica = 0, 0, parallel_state.get_data_parallel_rank(with_context_parallel=True)
    return ShardedTensorFactory(key, parameter, lambda *given: list(pieces(*given)), torch.cat, replica_id=replica)


def _pieces(
    key: str, tensor: Tensor, replica: Any, _: Any, outer_offsets: tuple[Any, ...], sections: list[int]
) -> Iterator[ShardedTensor]:
    group = parallel_state.get_tensor_model_parallel_group()
    outer_index = tuple(index for _, index, _ in outer_offsets)
    whole_shape = (*(count for _, _, count in outer_offsets), len(tensor) * group.size(), *tensor.shape[1:])
    start = 0
    for piece in tensor.detach().split(sections):
        yield ShardedTensor(
            key,
            piece,
            piece.dtype,
            tuple(piece.shape),
            whole_shape,
            global_offset=(*outer_index, start + group.rank() * len(piece), *[0] * (piece.ndim - 1)),
            axis_fragmentations=None,  # the sections differ in size
            replica_id=replica,
            prepend_axis_num=len(outer_offsets),
        )
        start += len(piece) * group.size()
