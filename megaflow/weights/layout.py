"""How a model is spread over ranks, for training and for rollout, and which layouts a model can take."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from megaflow.config.schema.megatron import MegatronConfig
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.models.spec import ModelSpec

_MOST_CHARACTERS = 4096  # with the repeats written out
_REPEATS = (re.compile(r"\(([^()]+)\)\*(\d{1,4})"), re.compile(r"([^)])\*(\d{1,4})"))


@cache
def layers_by_chunk(text: str) -> tuple[int, ...] | None:
    """Return the layers of each virtual stage, in the model's order, or None if the text is no such layout.

    A layer for multi-token prediction, `m`, is passed over, since none is trained.
    """
    text = re.sub(r"[,\s]", "", text)
    for repeat in _REPEATS:
        while len(text) <= _MOST_CHARACTERS and (found := repeat.search(text)):
            text = text[: found.start()] + found[1] * int(found[2]) + text[found.end() :]
    if len(text) > _MOST_CHARACTERS or not re.fullmatch(r"E[tm|]*L", text):
        return None
    return tuple(chunk.count("t") for chunk in text.split("|"))


@dataclass(frozen=True)
class TrainLayout:
    """Megatron's rank order: TP varies fastest, then CP, DP and PP. Within a stage, experts are dealt out whole."""

    world: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    cp: int = 1
    written_pipeline: str | None = None  # in Megatron's notation

    @classmethod
    def of(cls, config: MegatronConfig, world: int) -> "TrainLayout":
        overrides = config.override_transformer_config
        pp = config.pipeline_model_parallel_size
        written_chunks = layers_by_chunk(overrides.pipeline_model_parallel_layout or "") or ()
        return cls(
            world,
            config.tensor_model_parallel_size,
            pp,
            config.virtual_pipeline_model_parallel_size or max(len(written_chunks) // pp, 1),
            config.expert_model_parallel_size,
            overrides.num_layers_in_first_pipeline_stage,
            overrides.num_layers_in_last_pipeline_stage,
            config.context_parallel_size,
            overrides.pipeline_model_parallel_layout,
        )

    @property
    def stage_size(self) -> int:
        return self.world // self.pp

    @property
    def copies(self) -> int:
        """Return how many ranks hold each dense parameter, and add up its gradient. That is CP x DP."""
        return self.stage_size // self.tp

    @property
    def dp(self) -> int:
        return self.copies // self.cp

    def replica_of(self, rank: int) -> int:
        return rank % self.stage_size // (self.tp * self.cp)

    def output_ranks(self) -> list[int]:
        """Return for each DP replica, a rank that holds the model's outputs."""
        return list(range(self.world - self.stage_size, self.world, self.tp * self.cp))

    def context_groups(self) -> list[list[int]]:
        """Return the groups of ranks that divide a micro-batch's tokens among them."""
        span = self.tp * self.cp
        starts = range(0, self.world, span)
        return [list(range(start + first, start + span, self.tp)) for start in starts for first in range(self.tp)]

    def chunk_layers(self, layers: int) -> list[int] | None:
        """Return the layers of each virtual stage, in the model's order, or None if they cannot be dealt out."""
        if self.written_pipeline:
            chunks = list(layers_by_chunk(self.written_pipeline) or ())
            has_other_keys = self.first_stage_layers or self.last_stage_layers
            fits = len(chunks) == self.pp * self.vpp and sum(chunks) == layers and all(chunks[1:-1])
            return chunks if fits and not has_other_keys else None
        first = [self.first_stage_layers] if self.first_stage_layers else []
        last = [self.last_stage_layers] if self.last_stage_layers else []
        others = self.pp - len(first + last)
        counts = first + [(layers - sum(first + last)) // max(others, 1)] * others + last
        fits = len(counts) == self.pp and sum(counts) == layers and all(c > 0 and c % self.vpp == 0 for c in counts)
        return [count // self.vpp for count in counts] * self.vpp if fits else None

    def stage_layers(self, layers: int) -> list[int] | None:
        """Return how many layers each stage has, or None if they cannot be dealt out."""
        chunks = self.chunk_layers(layers)
        return chunks and [sum(chunks[stage :: self.pp]) for stage in range(self.pp)]

    def stage_of_layer(self, layers: int) -> list[int]:
        chunks = self.chunk_layers(layers)
        assert chunks is not None
        return [chunk % self.pp for chunk, count in enumerate(chunks) for _ in range(count)]

    def faults(self, spec: ModelSpec, section: str) -> Iterator[str]:
        """`section` is the config section that set this layout, such as "actor.megatron"."""
        # Megatron cuts the fused QKV rows evenly, also where ranks outnumber KV heads.
        fused_rows = sum(
            spec.length(kind) for kind in spec.kinds if kind.split in ("query", "key_value") and len(kind.shape) == 2
        )
        sizes = [tp for tp in _tp_sizes(spec) if fused_rows % tp == 0]
        yield from _tp_faults(f"{section}.tensor_model_parallel_size", self.tp, sizes, spec)
        if self.vpp > 1 and self.pp == 1:
            yield f"{section}.virtual_pipeline_model_parallel_size={self.vpp} needs a pipeline of several stages"
        elif self.written_pipeline and self.chunk_layers(spec.layers) is None:
            yield (
                f"{section}.override_transformer_config.pipeline_model_parallel_layout={self.written_pipeline:.80} "
                f"should be E, a t for each of the model's {spec.layers} layers, and L, cut by | into "
                f"{self.pp * self.vpp} stages. Only the first and the last may have no t (an m is not trained), and "
                "num_layers_in_first_pipeline_stage and _last_ cannot be set beside it"
            )
        elif self.stage_layers(spec.layers) is None:
            yield (
                f"{section}.pipeline_model_parallel_size={self.pp}"
                + (f" with {self.vpp} virtual stages each" if self.vpp > 1 else "")
                + f" cannot divide the model's {spec.layers} layers. Even pipelines can have "
                f"{_listed(_divisors(spec.layers))} stages in all; for an uneven one, set "
                f"{section}.override_transformer_config.num_layers_in_first_pipeline_stage or "
                "num_layers_in_last_pipeline_stage so that the other stages get equal shares"
            )
        yield from _ep_faults(f"{section}.expert_model_parallel_size", self.ep, spec)
        if self.tp in sizes and self.cp not in (cps := context_parallel_sizes(spec, self.tp)):
            yield (
                f"{section}.context_parallel_size={self.cp} should divide the heads that a rank has at TP {self.tp}; "
                f"it can be {_listed(cps)}"
            )
        dense = f"TP {self.tp}" if self.cp == 1 else f"TP {self.tp} x CP {self.cp}"
        for words, size in (dense, self.tp * self.cp), (f"EP {self.ep}", self.ep):
            if self.world % (size * self.pp):
                yield f"{section}: {words} x PP {self.pp} should divide the {self.world} device(s) of its pool"
                break


@dataclass(frozen=True)
class RolloutLayout:
    """Replicas of `tp` consecutive ranks. With `whole`, each rank is sent whole tensors and cuts them itself.

    Under DP attention a replica has `dp` groups of ranks, each with its own requests, cache and copy of all but the
    MLPs. So `tp` is the product of the config's TP and DP.
    """

    world: int = 1
    tp: int = 1
    ep: int = 1
    whole: bool = False
    dp: int = 1

    @classmethod
    def of(cls, config: RolloutConfig, world: int, whole: bool = False) -> "RolloutLayout":
        return cls(world, config.replica_size, config.expert_parallel_size, whole, config.data_parallel_size)

    @property
    def attention_tp(self) -> int:
        return self.tp // self.dp

    @property
    def size_setting(self) -> str:
        """Return the keys that set a replica's size, for messages."""
        setting = f"rollout.tensor_model_parallel_size={self.attention_tp}"
        return setting if self.dp == 1 else f"{setting} x rollout.data_parallel_size={self.dp}"

    @property
    def replicas(self) -> int:
        return self.world // self.tp

    def faults(self, spec: ModelSpec) -> Iterator[str]:
        yield from _tp_faults("rollout.tensor_model_parallel_size", self.attention_tp, _tp_sizes(spec), spec)
        if self.dp > 1:
            yield from self._dp_faults(spec)
        if spec.delta and not attention_interval(spec):
            yield "SGLang can sample from a model with delta nets only if its layer_types attend in every n-th layer"
        if spec.experts and leading_dense_layers(spec) != sum(not layer.has_experts for layer in spec.layer_specs):
            yield "SGLang can sample from a model with experts only if its dense layers all come first"
        yield from _ep_faults("rollout.expert_parallel_size", self.ep, spec)
        if self.whole and not spec.architecture.is_llama_like:
            yield (
                f"SGLang's loader cannot take a {spec.family} model a few tensors at a time, so it needs the "
                "direct sync: leave out rollout.checkpoint_engine.backend=full, and any SGLang argument that changes "
                "how it stores its parameters"
            )
        if self.tp % self.ep:
            yield f"rollout.expert_parallel_size={self.ep} should divide {self.size_setting}"
        if self.world % self.tp:
            yield f"{self.size_setting} should divide the {self.world} device(s) of its pool"

    def _dp_faults(self, spec: ModelSpec) -> Iterator[str]:
        if not spec.experts or not spec.architecture.has_dp_attention:
            yield (
                f"rollout.data_parallel_size={self.dp} asks for DP attention, which is not for a {spec.family} model. "
                "Leave it out: the pool holds as many replicas as fit"
            )
        elif math.gcd(spec.ffn, spec.shared_ffn, spec.expert_ffn * self.ep) % self.tp:
            widths = " and ".join(str(size) for size in (spec.ffn, spec.expert_ffn, spec.shared_ffn) if size)
            yield f"{self.size_setting} ranks cannot divide the model's MLP of {widths}"


def context_parallel_sizes(spec: ModelSpec, tp: int) -> list[int]:
    return _divisors(math.gcd(spec.heads, spec.delta.key_heads if spec.delta else 0) // tp)


def attention_interval(spec: ModelSpec) -> int | None:
    """Return n if every n-th layer attends, and all others are recurrent."""
    attends = [layer.mixer != "delta" for layer in spec.layer_specs]
    intervals = range(1, spec.layers + 1)
    return next((n for n in intervals if attends == [(layer + 1) % n == 0 for layer in range(spec.layers)]), None)


def leading_dense_layers(spec: ModelSpec) -> int:
    return next((n for n, layer in enumerate(spec.layer_specs) if layer.has_experts), spec.layers)


def _tp_sizes(spec: ModelSpec) -> list[int]:
    divided = math.gcd(
        spec.heads, spec.ffn, spec.expert_ffn, spec.shared_ffn, spec.delta.key_heads if spec.delta else 0
    )
    return [tp for tp in _divisors(divided) if spec.kv_heads % tp == 0 or tp % spec.kv_heads == 0]


def _tp_faults(key: str, tp: int, sizes: list[int], spec: ModelSpec) -> Iterator[str]:
    if tp not in sizes:
        delta_heads = f", {spec.delta.key_heads} key heads in its delta nets" if spec.delta else ""
        widths = " and ".join(str(size) for size in (spec.ffn, spec.expert_ffn, spec.shared_ffn) if size)
        yield (
            f"{key}={tp} does not fit a model with {spec.heads} attention heads, {spec.kv_heads} KV heads{delta_heads} "
            f"and an MLP of {widths}; it can be {_listed(sizes)}"
        )


def _ep_faults(key: str, ep: int, spec: ModelSpec) -> Iterator[str]:
    if ep not in (sizes := _divisors(spec.experts or 1)):
        yield f"{key}={ep} does not fit a model with {spec.experts or 'no'} experts; it can be {_listed(sizes)}"


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _listed(numbers: list[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, numbers[:-1])), str(numbers[-1])]))
