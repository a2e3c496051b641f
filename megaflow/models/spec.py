"""A model's shape as plain data: all that the engines and the plan need to know of its config."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from megaflow.errors import refuse
from megaflow.models.architecture import Architecture, Kind
from megaflow.models.blocks import LM_HEAD, VALUE_HEAD
from megaflow.models.families import FAMILIES

type Head = Literal["language", "value"]

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Settings that change any family's computation, with the one value of each that is implemented.
_REQUIRED: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
}
_MOST = {
    "num_hidden_layers": 1024,
    "num_attention_heads": 4096,
    "num_key_value_heads": 4096,
    "head_dim": 4096,
    "num_experts": 4096,
    "num_local_experts": 4096,
    "num_experts_per_tok": 4096,
    "hidden_size": 1 << 20,
    "intermediate_size": 1 << 22,
    "moe_intermediate_size": 1 << 22,
    "vocab_size": 1 << 24,
}


class Weight(NamedTuple):
    """One Hugging Face tensor."""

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
    ffn: int  # of one expert, if there are experts
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    tied: bool
    experts: int
    experts_per_token: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    max_length: int
    sliding_window: int | None
    outputs = 1  # of a value head

    @classmethod
    def of(cls, config: Any, head: Head = "language") -> "ModelSpec":
        """Read a transformers config. What the engines would compute differently is refused by name."""
        refuse(_unsupported(config))
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        frequencies, scale = _rope(config, head_size)
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
        return cls(
            family=config.model_type,
            head=head,
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            ffn=getattr(config, "moe_intermediate_size", config.intermediate_size),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            vocab=config.vocab_size,
            tied=head == "language" and config.tie_word_embeddings,
            experts=_experts(config),
            experts_per_token=getattr(config, "num_experts_per_tok", 0),
            norm_eps=config.rms_norm_eps,
            rope_frequencies=frequencies,
            rope_scale=scale,
            max_length=_context_length(config),
            sliding_window=getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None,
        )

    @property
    def architecture(self) -> Architecture:
        return FAMILIES[self.family]

    @cached_property
    def weights_a_token_meets(self) -> int:
        """Count the elements of one layer's matrices by which a token is multiplied."""
        matrices = [kind for kind in self.kinds if kind.in_layer and len(kind.shape) == 2]
        return sum(math.prod(self.shape(kind)) * (self.experts_per_token if kind.in_expert else 1) for kind in matrices)

    @property
    def query_size(self) -> int:
        return self.heads * self.head_size

    @property
    def key_value_size(self) -> int:
        return self.kv_heads * self.head_size

    @cached_property
    def kinds(self) -> tuple[Kind, ...]:
        head = (VALUE_HEAD,) if self.head == "value" else () if self.tied else (LM_HEAD,)
        return self.architecture.kinds + head

    def shape(self, kind: Kind) -> tuple[int, ...]:
        return tuple(getattr(self, size) for size in kind.shape)

    def length(self, kind: Kind) -> int:
        """Return the size along the axis that tensor parallelism may divide."""
        return self.shape(kind)[kind.axis]

    def width(self, kind: Kind) -> int:
        """Return the size along the other axis, which is 1 for a vector."""
        return math.prod(self.shape(kind)) // self.length(kind)

    def weights(self) -> Iterator[Weight]:
        yield from (Weight(kind) for kind in self.kinds if not kind.in_layer)
        shared = [kind for kind in self.kinds if kind.in_layer and not kind.in_expert]
        per_expert = [kind for kind in self.kinds if kind.in_expert]
        for layer in range(self.layers):
            yield from (Weight(kind, layer) for kind in shared)
            yield from (Weight(kind, layer, expert) for expert in range(self.experts) for kind in per_expert)


def size_faults(stored: dict[str, Any]) -> Iterator[str]:
    """Yield the sizes in a config.json that no model can have."""
    for name, most in _MOST.items():
        size = stored.get(name)
        if size is not None and not (type(size) is int and 1 <= size <= most):
            yield f"config.json has {name}={size!r:.40}, which should be a whole number from 1 to {most}"


def _unsupported(config: Any) -> Iterator[str]:
    if config.model_type not in FAMILIES:
        yield f"the architecture {config.model_type} is not supported, only {', '.join(FAMILIES)}"
        return
    for setting, value in (_REQUIRED | dict(FAMILIES[config.model_type].required)).items():
        if getattr(config, setting, value) != value:
            yield f"the model's {setting}={getattr(config, setting)} is not supported, only {value}"
    if (rope_type := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        yield f"the model's RoPE type {rope_type} is not supported, only {', '.join(_ROPE_TYPES)}"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        yield "the model's partial_rotary_factor is not supported"
    if config.num_attention_heads % config.num_key_value_heads:
        yield "the model's num_key_value_heads should divide its num_attention_heads"
    if getattr(config, "num_experts_per_tok", 0) > _experts(config):
        yield f"the model's num_experts_per_tok={config.num_experts_per_tok} is over its {_experts(config)} experts"


def _experts(config: Any) -> int:
    return getattr(config, "num_experts", 0) or getattr(config, "num_local_experts", 0)


def _context_length(config: Any) -> int:
    rope = config.rope_parameters
    if rope["rope_type"] not in ("linear", "yarn"):  # Llama 3's factor scales frequencies, and says nothing of length
        return config.max_position_embeddings
    original_length = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    return max(config.max_position_embeddings, int(original_length * (rope.get("factor") or 1)))


def _rope(config: Any, head_size: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return tuple(frequencies.tolist()), scale
