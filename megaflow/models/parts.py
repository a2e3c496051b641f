"""Plain descriptions of a model's parts, as `ModelSpec` holds them."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megaflow.models.architecture import Kind, Mixer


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
