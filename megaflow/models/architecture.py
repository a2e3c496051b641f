"""What megaflow has to know of a model family. Each file in `families/` gives one `Architecture`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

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
