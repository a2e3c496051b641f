"""Plain descriptions of a model family, of a model's parts, and of its LoRA adapters.

Each file in `families/` gives one `Architecture`. A `ModelSpec` holds the other classes, with one model's sizes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

type Mixer = Literal["attention", "latent", "delta"]
type Condition = Callable[[Any, int], bool]  # of a transformers config and a layer's index


@dataclass(frozen=True)
class Kind:
    """One line of the weight map: which Hugging Face tensor sits in which Megatron and which SGLang parameter.

    Names may hold `{layer}` and `{expert}`. Tensors that name the same parameter are fused into it in their order.

    A kind is always a vector or a matrix, of which each rank holds one interval. So a stored tensor whose parts are
    divided separately has a kind for each part, named `TENSOR#SECTION`.
    """

    name: str
    shape: tuple[str, ...]  # the names of `ModelSpec`'s sizes
    megatron: str
    sglang: str
    # What tensor parallelism divides, and along which axis. None: every rank holds it whole.
    split: Literal["vocab", "query", "key_value", "even"] | None = None
    axis: int = 0
    # The size, such as `heads`, for each of which the stored tensor has a run of every section. None: just one run.
    groups: str | None = None
    stack: str | None = None  # the tensor that holds this for all experts, in files that stack them
    stored_as: Literal["plain", "transposed", "convolution"] = "plain"  # a convolution has a middle axis of 1
    is_buffer: bool = False  # a vector that is never trained, and that stays in fp32
    is_added_once: bool = False  # an expert's bias that only the first of SGLang's ranks with that expert holds

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def tensor(self) -> str:
        """Return the name of the Hugging Face tensor, of which this may be a section."""
        return self.name.partition("#")[0]

    @property
    def in_layer(self) -> bool:
        return "{layer}" in self.name

    @property
    def in_expert(self) -> bool:
        return "{expert}" in self.name


def _no_fields(config: Any) -> Mapping[str, Any]:
    return {}


def _everywhere(config: Any, layer: int) -> bool:
    return True


@dataclass(frozen=True)
class Block:
    """A part of a model that families share: its tensors, and the options with which Megatron builds them."""

    kinds: tuple[Kind, ...]
    megatron_options: Mapping[str, Any] = field(default_factory=dict)
    fields: Callable[[Any], Mapping[str, Any]] = _no_fields  # those of `ModelSpec` that it reads from a config
    mixer: Mixer | None = None  # if it is what mixes a layer's tokens
    is_in: Condition = _everywhere
    size_keys: tuple[str, ...] = ()  # the sizes in config.json that it reads, beyond those that every family has

    def where(self, condition: Condition) -> "Block":
        """Return the block for only those layers that meet a condition."""
        return replace(self, is_in=lambda config, layer: self.is_in(config, layer) and condition(config, layer))


@dataclass(frozen=True)
class Architecture:
    name: str  # as transformers' classes begin, such as `Llama`
    blocks: tuple[Block, ...]
    sglang_class: str  # `MODULE:CLASS` below `sglang.srt.models`, which may be another family's
    # Settings in config.json that change the computation, with the one value of each that the blocks implement.
    required: Mapping[str, Any] = field(default_factory=dict)
    # Keys that older readers of an exported config.json need, with the name of the `ModelSpec` size in each.
    exported_sizes: Mapping[str, str] = field(default_factory=dict)
    # Of the settings that other families require, those that these blocks implement at any value.
    free: tuple[str, ...] = ()
    has_windows: bool = True  # False where transformers ignores a `sliding_window` in config.json
    classifier_name: str | None = None  # where transformers' classifier does not begin with `name`
    has_dp_attention: bool = True  # False for a mixture of experts whose class in SGLang lacks it
    stacks_experts: Literal["never", "maybe", "always"] = "never"  # in its files
    # How the names of tensors begin that are not trained, and are carried into exports. `{layers}` is their number.
    untrained: tuple[str, ...] = ()
    config_type: str | None = None  # the `model_type` as which to read it, if transformers lacks its own
    # Llama's layer and its near kin. Transformer Engine builds those, and SGLang loads them a few tensors at a time.
    is_llama_like: bool = True

    @property
    def size_keys(self) -> set[str]:
        """Return the sizes in config.json that its blocks read. Any other may hold whatever it likes."""
        return {key for block in self.blocks for key in block.size_keys}


class Rope(NamedTuple):
    """A head's first channels are rotated, two for each frequency."""

    frequencies: tuple[float, ...]
    scale: float
    theta: float  # from which the frequencies were made


class LayerSpec(NamedTuple):
    kinds: tuple[Kind, ...]
    mixer: Mixer
    rope: Rope
    window: int | None  # how many tokens a query sees, itself included

    @property
    def has_experts(self) -> bool:
        return any(kind.in_expert for kind in self.kinds)


class Routing(NamedTuple):
    """How a token's experts are chosen and weighed. The default is a softmax over the best logits."""

    is_sigmoid: bool = False  # a bias then shifts the choice, but not the weights
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0


class DeltaNetSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_head_size: int
    value_head_size: int
    taps: int  # of its convolution

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_head_size

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_head_size

    @property
    def state_size(self) -> int:
        return self.key_head_size * self.value_size


class LatentSizes(NamedTuple):
    """The sizes of multi-head latent attention. A head's query and key have a plain part and then a rotated one."""

    heads: int
    query_rank: int | None  # None: queries come straight from the hidden state
    key_value_rank: int
    plain_size: int
    rotated_size: int
    value_head_size: int
    norm_eps: float = 1e-6  # transformers gives the two latents' norms this, whatever the config says

    @property
    def cached_size(self) -> int:
        return self.key_value_rank + self.rotated_size

    @property
    def expanded_size(self) -> int:
        return self.heads * (self.plain_size + self.value_head_size)

    @property
    def value_size(self) -> int:
        return self.heads * self.value_head_size


class Target(NamedTuple):
    """A module with an adapter. All experts' copies of a matrix are one module, as they are in transformers."""

    name: str  # such as `model.layers.0.self_attn.q_proj`
    layer: int
    kinds: tuple[Kind, ...]  # its sections, which share A
    rank: int = 0
    alpha: float = 0

    @property
    def is_of_experts(self) -> bool:
        return self.kinds[0].in_expert


@dataclass(frozen=True)
class Lora:
    """A model's adapters. Those that come from PEFT may have a rank and an alpha of their own."""

    rank: int
    alpha: float
    targets: tuple[Target, ...]
    is_rank_stabilized: bool = False  # alpha is then divided by the root of the rank
    folder: Path | None = None  # of a PEFT adapter to start from. Otherwise A is drawn by `start` and `seed`
    start: str = "kaiming"
    seed: int = 0
    base: str = ""  # the frozen model's name or folder
    base_fingerprint: str = ""

    def scale(self, target: Target) -> float:
        return target.alpha / (target.rank**0.5 if self.is_rank_stabilized else target.rank)
