"""A model's shape as plain data: all that the engines and the plan need to know of its config."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from megaflow.errors import refuse
from megaflow.models import configs
from megaflow.models.architecture import Architecture, Block, DeltaNetSizes, Kind, LatentSizes, LayerSpec, Lora, Routing
from megaflow.models.blocks import LM_HEAD, VALUE_HEAD
from megaflow.models.families import FAMILIES

type Head = Literal["language", "value"]


class Weight(NamedTuple):
    """One Hugging Face tensor, or one section of it, or one expert's part of a stack."""

    kind: Kind
    layer: int | None = None
    expert: int | None = None

    @property
    def name(self) -> str:
        return self.kind.name.format(layer=self.layer, expert=self.expert)


@dataclass(frozen=True)
class ModelSpec:
    family: str
    head: Head
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    tied: bool
    norm_eps: float
    max_length: int
    layer_specs: tuple[LayerSpec, ...]
    block_indices: tuple[int, ...]  # those of the architecture's blocks that some layer has
    quantization: dict[str, Any] | None = field(compare=False)  # of its files; the weights are dequantised
    lora: Lora | None = field(default=None, compare=False)  # if it trains adapters, and nothing else
    # The blocks set the rest.
    ffn: int = 0  # of a dense MLP
    activation: Literal["silu", "gelu", "clamped"] = "silu"
    experts: int = 0
    experts_per_token: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    routing: Routing = field(default_factory=Routing)
    delta: DeltaNetSizes | None = None
    latent: LatentSizes | None = None
    softmax_scale: float | None = None  # None: one over the root of the head size
    embedding_scale: float = 1.0
    has_output_norms: bool = False
    has_sinks: bool = False
    outputs = 1  # of a value head, or of a gate

    @classmethod
    def of(cls, config: Any, head: Head = "language") -> "ModelSpec":
        """Read a transformers config. What the engines would compute differently is refused by name."""
        refuse(configs.unsupported(config))
        text = config.get_text_config()
        architecture = FAMILIES[config.model_type]
        layers = range(text.num_hidden_layers)
        blocks_of_layer = [[block for block in architecture.blocks if block.is_in(text, layer)] for layer in layers]
        used = [index for index, block in enumerate(architecture.blocks) if any(block.is_in(text, n) for n in layers)]
        fields = {
            "family": config.model_type,
            "head": head,
            "layers": len(layers),
            "hidden": text.hidden_size,
            "heads": text.num_attention_heads,
            "kv_heads": text.num_key_value_heads,
            "head_size": configs.head_size(text),
            "vocab": text.vocab_size,
            "tied": head == "language" and config.tie_word_embeddings,
            "norm_eps": text.rms_norm_eps,
            "max_length": configs.context_length(text),
            "layer_specs": _layer_specs(text, blocks_of_layer, architecture),
            "block_indices": tuple(used),
            "quantization": getattr(config, "quantization_config", None),
        }
        for index in used:
            fields.update(architecture.blocks[index].fields(text))
        return cls(**fields)

    @property
    def architecture(self) -> Architecture:
        return FAMILIES[self.family]

    @property
    def has_like_layers(self) -> bool:
        """Say whether all layers have the same tensors, so that a checkpoint can stack them."""
        return all(layer.kinds == self.layer_specs[0].kinds for layer in self.layer_specs)

    @property
    def recurrent_layers(self) -> int:
        return sum(layer.mixer == "delta" for layer in self.layer_specs)

    @property
    def query_size(self) -> int:
        return self.heads * self.head_size

    @property
    def key_value_size(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def expert_gate_and_up(self) -> int:
        return 2 * self.expert_ffn

    @property
    def megatron_options(self) -> dict[str, Any]:
        return {name: value for block in self._blocks for name, value in block.megatron_options.items()}

    @cached_property
    def kinds(self) -> tuple[Kind, ...]:
        head = (VALUE_HEAD,) if self.head == "value" else () if self.tied else (LM_HEAD,)
        return tuple(kind for block in self._blocks for kind in block.kinds) + head

    @cached_property
    def layers_of(self) -> dict[Kind, list[int]]:
        """Return the layers that have each kind."""
        return {kind: [n for n, layer in enumerate(self.layer_specs) if kind in layer.kinds] for kind in self.kinds}

    def copies(self, kind: Kind) -> int:
        """Return how many layers have a kind. That is 1 for a kind outside the layers."""
        return len(self.layers_of[kind]) if kind.in_layer else 1

    def size(self, name: str) -> int:
        return attrgetter(name)(self)

    def shape(self, kind: Kind) -> tuple[int, ...]:
        return tuple(map(self.size, kind.shape))

    def length(self, kind: Kind) -> int:
        """Return the size along the axis that tensor parallelism may divide."""
        return self.size(kind.shape[kind.axis])

    def width(self, kind: Kind) -> int:
        """Return the size along the other axis, which is 1 for a vector."""
        return math.prod(self.shape(kind)) // self.length(kind)

    def weights(self) -> Iterator[Weight]:
        yield from (Weight(kind) for kind in self.kinds if not kind.in_layer)
        for number, layer in enumerate(self.layer_specs):
            per_expert = [kind for kind in layer.kinds if kind.in_expert]
            yield from (Weight(kind, number) for kind in layer.kinds if not kind.in_expert)
            yield from (Weight(kind, number, expert) for expert in range(self.experts) for kind in per_expert)

    @property
    def _blocks(self) -> list[Block]:
        return [self.architecture.blocks[index] for index in self.block_indices]


def _layer_specs(config: Any, blocks_of_layer: list[list[Block]], architecture: Architecture) -> tuple[LayerSpec, ...]:
    types = configs.layer_types(config)
    ropes = {layer_type: configs.rope(config, layer_type) for layer_type in set(types)}
    window = getattr(config, "sliding_window", None) if architecture.has_windows else None
    return tuple(
        LayerSpec(
            kinds=tuple(kind for block in blocks for kind in block.kinds if kind.in_layer),
            mixer=next(block.mixer for block in blocks if block.mixer),
            rope=ropes[layer_type],
            window=window if layer_type == "sliding_attention" else None,
        )
        for layer_type, blocks in zip(types, blocks_of_layer, strict=True)
    )
