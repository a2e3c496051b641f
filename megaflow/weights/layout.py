"""How a model is spread over ranks, for training and for rollout, and which layouts a model can take."""

from collections.abc import Iterator
from dataclasses import dataclass

from megaflow.config.schema.megatron import MegatronConfig
from megaflow.models.spec import ModelSpec


@dataclass(frozen=True)
class TrainLayout:
    """Megatron's rank order: TP varies fastest, then DP, then PP. Within a stage, experts are dealt out whole."""

    world: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None

    @classmethod
    def of(cls, config: MegatronConfig, world: int) -> "TrainLayout":
        return cls(
            world,
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            config.virtual_pipeline_model_parallel_size or 1,
            config.expert_model_parallel_size,
            config.override_transformer_config.num_layers_in_first_pipeline_stage,
            config.override_transformer_config.num_layers_in_last_pipeline_stage,
        )

    @property
    def stage_size(self) -> int:
        return self.world // self.pp

    @property
    def dp(self) -> int:
        return self.stage_size // self.tp

    def replica_of(self, rank: int) -> int:
        return rank % self.stage_size // self.tp

    def output_ranks(self) -> list[int]:
        """Return for each DP replica, a rank that holds the model's outputs."""
        return list(range(self.world - self.stage_size, self.world, self.tp))

    def stage_layers(self, layers: int) -> list[int] | None:
        """Return how many layers each stage has, or None if they cannot be dealt out."""
        first = [self.first_stage_layers] if self.first_stage_layers else []
        last = [self.last_stage_layers] if self.last_stage_layers else []
        others = self.pp - len(first + last)
        counts = first + [(layers - sum(first + last)) // max(others, 1)] * others + last
        fits = len(counts) == self.pp and sum(counts) == layers and all(c > 0 and c % self.vpp == 0 for c in counts)
        return counts if fits else None

    def stage_of_layer(self, layers: int) -> list[int]:
        counts = self.stage_layers(layers)
        assert counts is not None
        return [stage for stage, count in enumerate(counts) for _ in range(count // self.vpp)] * self.vpp

    def faults(self, spec: ModelSpec, section: str) -> Iterator[str]:
        """`section` is the config section that set this layout, such as "actor.megatron"."""
        # Megatron cuts the fused QKV rows evenly, also where ranks outnumber KV heads.
        sizes = [tp for tp in _tp_sizes(spec) if (spec.query_size + 2 * spec.key_value_size) % tp == 0]
        yield from _tp_faults(f"{section}.tensor_model_parallel_size", self.tp, sizes, spec)
        if self.vpp > 1 and self.pp == 1:
            yield f"{section}.virtual_pipeline_model_parallel_size={self.vpp} needs a pipeline of several stages"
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
        for name, size in ("TP", self.tp), ("EP", self.ep):
            if self.world % (size * self.pp):
                yield f"{section}: {name} {size} x PP {self.pp} should divide the {self.world} device(s) of its pool"
                break


@dataclass(frozen=True)
class RolloutLayout:
    """Replicas of `tp` consecutive ranks. With `whole`, each rank is sent whole tensors and cuts them itself."""

    world: int = 1
    tp: int = 1
    ep: int = 1
    whole: bool = False

    @property
    def replicas(self) -> int:
        return self.world // self.tp

    def faults(self, spec: ModelSpec) -> Iterator[str]:
        yield from _tp_faults("rollout.tensor_model_parallel_size", self.tp, _tp_sizes(spec), spec)
        yield from _ep_faults("rollout.expert_parallel_size", self.ep, spec)
        if self.tp % self.ep:
            yield f"rollout.expert_parallel_size={self.ep} should divide rollout.tensor_model_parallel_size={self.tp}"
        if self.world % self.tp:
            yield f"rollout.tensor_model_parallel_size={self.tp} should divide the {self.world} device(s) of its pool"


def _tp_sizes(spec: ModelSpec) -> list[int]:
    return [
        tp
        for tp in _divisors(spec.heads)
        if (spec.kv_heads % tp == 0 or tp % spec.kv_heads == 0) and spec.ffn % tp == 0
    ]


def _tp_faults(key: str, tp: int, sizes: list[int], spec: ModelSpec) -> Iterator[str]:
    if tp not in sizes:
        yield (
            f"{key}={tp} does not fit a model with {spec.heads} attention heads, {spec.kv_heads} KV heads and an MLP "
            f"of {spec.ffn}; it can be {_listed(sizes)}"
        )


def _ep_faults(key: str, ep: int, spec: ModelSpec) -> Iterator[str]:
    if ep not in (sizes := _divisors(spec.experts or 1)):
        yield f"{key}={ep} does not fit a model with {spec.experts or 'no'} experts; it can be {_listed(sizes)}"


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _listed(numbers: list[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, numbers[:-1])), str(numbers[-1])]))
