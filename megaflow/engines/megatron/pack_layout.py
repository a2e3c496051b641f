"""What all layers need of one pack. Megatron hands it down to each, and keeps it for recomputing them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams

from megaflow.batch import moved
from megaflow.engines.megatron import attention
from megaflow.engines.megatron.context import ContextGroup
from megaflow.engines.megatron.kernels.rope import Rotation
from megaflow.engines.megatron.packing import Pack
from megaflow.engines.megatron.recurrence import Recurrence
from megaflow.engines.megatron.replay import Chooser
from megaflow.models.architecture import Rope
from megaflow.models.spec import ModelSpec


@dataclass(kw_only=True)
class PackLayout(PackedSeqParams):
    rotations: dict[Rope, Rotation]
    attentions: dict[int | None, attention.Attend]  # by window
    recurrence: Recurrence | None
    context: ContextGroup
    exchanges: dict[Any, Any] = field(default_factory=dict)  # what each layer of experts has sent for this pack
    chooser: Chooser | None = None  # under routing replay

    @classmethod
    def of(
        cls,
        pack: Pack,
        spec: ModelSpec,
        dtype: torch.dtype,
        context: ContextGroup,
        chooser: Chooser | None = None,
        fa4_heads: attention.Heads | None = None,
    ) -> "PackLayout":
        """The rotations are of this rank's part of the pack. Attention and the recurrence are over all of it."""
        device = pack.tokens.device
        attending = [layer for layer in spec.layer_specs if layer.mixer != "delta"]
        return cls(
            qkv_format="thd",
            rotations={rope: _rotation(pack, rope) for rope in {layer.rope for layer in attending}},
            attentions={
                window: attention.over(pack.segments, dtype, device, window, spec.has_sinks, fa4_heads)
                for window in {layer.window for layer in attending}
            },
            recurrence=Recurrence(pack.segments, spec.delta.taps, dtype, device) if spec.delta else None,
            context=context,
            chooser=chooser,
        )


def _rotation(pack: Pack, rope: Rope) -> Rotation:
    """Each token turns by its position in its own sequence."""
    frequencies = moved(torch.tensor(rope.frequencies), pack.tokens.device)
    angles = torch.outer(pack.positions.float(), frequencies)[:, None]
    return Rotation(angles.cos() * rope.scale, angles.sin() * rope.scale)
