"""What megaflow has to know of a model family. Each file in `families/` gives one `Architecture`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Kind:
    """One line of the weight map: which Hugging Face tensor sits in which Megatron and which SGLang parameter.

    Names may hold `{layer}` and `{expert}`. Tensors that name the same parameter are fused into it in their order.
    """

    name: str
    shape: tuple[str, ...]  # the names of `ModelSpec`'s sizes
    megatron: str
    sglang: str
    # What tensor parallelism divides, and along which axis. None: every rank holds it whole.
    split: Literal["vocab", "query", "key_value", "even"] | None = None
    axis: int = 0

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def in_layer(self) -> bool:
        return "{layer}" in self.name

    @property
    def in_expert(self) -> bool:
        return "{expert}" in self.name


@dataclass(frozen=True)
class Block:
    """A part of a model that families share: its tensors, and the options with which Megatron builds them."""

    kinds: tuple[Kind, ...]
    megatron_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Architecture:
    name: str  # as transformers' classes begin, such as `Llama`
    blocks: tuple[Block, ...]
    sglang_class: str  # `MODULE:CLASS` below `sglang.srt.models`, which may be another family's
    # Settings in config.json that change the computation, with the one value of each that the blocks implement.
    required: Mapping[str, Any] = field(default_factory=dict)
    # Keys that older readers of an exported config.json need, with the name of the `ModelSpec` size in each.
    exported_sizes: Mapping[str, str] = field(default_factory=dict)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(kind for block in self.blocks for kind in block.kinds)

    @property
    def megatron_options(self) -> dict[str, Any]:
        return {name: value for block in self.blocks for name, value in block.megatron_options.items()}
