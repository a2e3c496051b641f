"""Apply `rules.yaml`, and convert the values of verl's keys that have a counterpart in another form."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

import yaml

from megaflow.config.keys import is_known, unknown_key_fault
from megaflow.config.schema import VERL_PPO_FLOW, VERL_SFT_FLOW
from megaflow.config.schema.roles import NO_REPLAY
from megaflow.config.verl import features
from megaflow.errors import UserError

type Setting = tuple[str, Any]

_RULES = yaml.load(resources.files(__package__).joinpath("rules.yaml").read_bytes(), yaml.CSafeLoader)
_ARE_OFF = "they belong to features that are off, or ask for what is so anyway"
_SGLANG = "rollout.engine_kwargs.sglang"
# Below one of our mappings, these may still be keys that the rules have to see to.
_PARTLY_OURS = ("rollout.engine_kwargs.vllm", "rollout.engine_kwargs.trtllm", "model.override_config.")
_OF_RL = ("rollout.", "algorithm.adv_estimator", "reward.", "critic.")
_LENGTHS = {"rollout.prompt_length": "data.max_prompt_length", "rollout.response_length": "data.max_response_length"}
_OVERRIDE = ".megatron.override_transformer_config."
_KWARGS = ".megatron.transformer_kwargs."
_REPLAY = "actor.router_replay.mode"
_ULYSSES = "ulysses_sequence_parallel_size"
_EXPERT_TP = "rollout.moe_tensor_parallel_size"
_ENGINES = ("*model_engine", "*.strategy", "rollout.name")
_WHEN_FALSE: dict[str, Setting] = {
    "rollout.val_kwargs.do_sample": ("rollout.val_kwargs.temperature", 0),
    "rollout.enable_chunked_prefill": (f"{_SGLANG}.chunked_prefill_size", -1),
    "rollout.enable_prefix_caching": (f"{_SGLANG}.disable_radix_cache", True),
}
_CONVERTED = (
    *_ENGINES,
    *(f"{role}.{key}" for role in ("actor", "critic") for key in ("use_dynamic_bsz", "optim.min_lr_ratio")),
    *("model.enable_gradient_checkpointing", "critic.model.enable_gradient_checkpointing"),
    *_WHEN_FALSE,
    *_LENGTHS,
    "rollout.do_sample",
    _EXPERT_TP,
    f"*{_ULYSSES}",
    *features.ASYNCHRONOUS_KEYS,
    *features.LORA_KEYS,
    *features.DISTILLATION_KEYS,
)
# verl's names for its own ways of moving weights.
_TRANSPORTS = ("naive", "nccl", "hccl", "nixl", "mooncake", "kimi_ckpt_engine")
_RENAMED_VALUES = {
    **{("rollout.checkpoint_engine.backend", transport): "auto" for transport in _TRANSPORTS},
    ("reward.reward_manager.name", "gdpo"): "naive",
    ("algorithm.adv_estimator", "tir_optimal_token_baseline"): "optimal_token_baseline",
}
_NULL_IS_UNSET = ".lr_warmup_steps", "model.override_config"
_AFTER_EACH_EPOCH = "after_each_epoch"
_EACH_EPOCH = {"trainer.save_freq": "trainer.save_each_epoch", "trainer.test_freq": "trainer.test_each_epoch"}


@dataclass
class Translation:
    faults: list[str] = field(default_factory=list)
    unused: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # keys, by the reason
    replaced: list[str] = field(default_factory=list)  # the settings that ask for other engines
    given: set[str] = field(default_factory=set)  # the keys that are set in the end, and so follow no other
    remarks: list[str] = field(default_factory=list)
    chose_sft: str | None = None  # the key that did
    asynchronous: dict[str, Any] = field(default_factory=dict)  # what the keys of an asynchronous trainer came to

    def notes(self, most_keys: int | None = 8) -> Iterator[str]:
        if self.chose_sft:
            yield f"{self.chose_sft} is a key of verl's SFT trainer, so this run has flow={VERL_SFT_FLOW}"
        yield from self.remarks
        if self.replaced:
            yield f"{', '.join(self.replaced)}: megaflow trains with Megatron-Core and samples with SGLang instead"
        if self.asynchronous:
            settings = ", ".join(f"{key}={value}" for key, value in self.asynchronous.items())
            yield f"verl's asynchronous trainer is {settings} here, and sampling runs as far ahead as that bound allows"
        for reason, keys in self.unused.items():
            more = f" and {len(keys) - most_keys} more" if most_keys and len(keys) > most_keys else ""
            yield f"no meaning here, since {reason}: {', '.join(keys[:most_keys])}{more}"


def renamed(settings: Iterable[Setting], result: Translation) -> Iterator[Setting]:
    """Yield the settings in today's spellings and in the same order, so that the later of two spellings wins."""
    given = dict(settings := list(settings))
    of_sft = [key for key in given if _matches(key, _RULES["imply_sft"])]
    # Beside keys of RL, `optim.lr` is a slip for `actor.optim.lr`, and must not turn the run into another.
    is_slip = given["flow"] == VERL_PPO_FLOW if "flow" in given else any(key.startswith(_OF_RL) for key in given)
    if of_sft and not is_slip and "flow" not in given:
        result.chose_sft = of_sft[0]
        yield "flow", VERL_SFT_FLOW
    result.faults += _replay_faults(given)
    manager_paths = [key for key in given if _renamed(key) == "reward.reward_manager.module.path"]
    for key, value in settings:
        name = "model_engine" if key in ("engine", "optim") else _renamed(key)  # the SFT trainer's config groups
        name = key if is_slip and key in of_sft else name
        if (key, value) == ("model", "hf_model"):
            result.unused[_ARE_OFF].append(key)
            continue
        is_own_manager = name == "reward.reward_manager.name" and any(given[path] for path in manager_paths)
        if isinstance(value, str) and not is_own_manager:
            value = _RENAMED_VALUES.get((name, value), value)
        if name in _EACH_EPOCH and _EACH_EPOCH[name] not in given:
            yield _EACH_EPOCH[name], _is_each_epoch(value)
        if name in _EACH_EPOCH and value == _AFTER_EACH_EPOCH:
            yield _EACH_EPOCH[name], True
            value = -1
        if _OVERRIDE in name and not is_known(name) and not is_foreign(name):
            name = name.replace(_OVERRIDE, _KWARGS)
        if (name == key and not key.endswith(_NULL_IS_UNSET)) or value is not None:
            yield name, value


def _is_each_epoch(frequency: Any) -> bool | str:
    """Say whether a frequency is an epoch. One that follows the other frequency follows it in this too."""
    for key, flag in _EACH_EPOCH.items():
        if frequency == f"${{{key}}}":
            return f"${{{flag}}}"
    return bool(frequency == _AFTER_EACH_EPOCH)


def _replay_faults(given: dict[str, Any]) -> Iterator[str]:
    """Refuse to let one spelling turn replay off in silence. A whole config of verl's has both, and sets only one."""
    spellings = [key for key in given if _renamed(key) == _REPLAY and given[key] is not None]
    for earlier, later in itertools.pairwise(spellings):
        if given[later] == NO_REPLAY and given[earlier] != NO_REPLAY:
            yield f"{earlier}={given[earlier]} and {later}={NO_REPLAY} are one key here: give both the same value"


def todays_name(key: str) -> str:
    return _LENGTHS.get(key) or _renamed(key)


def is_foreign(key: str) -> bool:
    """Say whether it is one of verl's keys that `translate` has to see to."""
    is_ours = is_known(key) and not key.startswith(_PARTLY_OURS) and not features.is_of_teachers_server(key)
    if key.endswith("_target_") or not is_ours:
        return _matches(key, _CONVERTED) or _missing(key) is not None or _reason(key) is not None
    return False


def translate(
    keys: Iterable[str], given: Collection[str], read: Callable[[str], Any], result: Translation
) -> Iterator[Setting]:
    """Yield the settings that foreign keys come to.

    `given` has all keys that are set, ours too. `read` gives any key's value, with interpolations resolved.
    """
    try:
        result.asynchronous = features.asynchronous_settings(given, read)
    except UserError as error:
        result.faults.append(str(error))
    yield from result.asynchronous.items()
    for settings in features.lora_settings, features.distillation_settings:
        try:
            yield from list(settings(given, read))
        except UserError as error:
            result.faults.append(str(error))
    if "rollout.name" in given and "rollout.data_parallel_size" not in given:
        yield from _implied_dp_attention(read, result)
    for key in keys:
        if key in features.ASYNCHRONOUS_KEYS:
            if not result.asynchronous:
                result.unused[_ARE_OFF].append(key)
        elif key in features.DISTILLATION_KEYS:
            if not read("distillation.enabled"):
                result.unused[_ARE_OFF].append(key)
        elif key in features.LORA_KEYS:
            if not features.is_lora_in_use(key, read):
                result.unused[_ARE_OFF].append(key)
        elif key.endswith("_target_") or not (_matches(key, _CONVERTED) or _missing(key)):
            if _reason(key) == _ARE_OFF and _is_of_feature_in_use(key, read) and read(key) is not None:
                result.faults.append(unknown_key_fault(key))
            else:
                result.unused[str(_reason(key))].append(key)
        elif missing := _missing(key):
            feature, off = missing
            if (value := read(key)) and (value.lower() if isinstance(value, str) else value) not in off:
                result.faults.append(f"{key}={value} cannot be had: megaflow does not have {feature}")
            else:
                result.unused[_ARE_OFF].append(key)
        else:
            yield from _converted(key, read, result)


def _is_of_feature_in_use(key: str, read: Callable[[str], Any]) -> bool:
    """Say whether a key is under LoRA or distillation while that is on. An unknown key there is then a typo."""
    if key.startswith("distillation."):
        return bool(read("distillation.enabled"))
    return key.startswith(("model.lora", "critic.model.lora")) and features.is_lora_in_use(key, read)


def _converted(key: str, read: Callable[[str], Any], result: Translation) -> Iterator[Setting]:
    value = read(key)
    role = "critic" if key.startswith("critic.") else "actor"
    name = key.rpartition(".")[2]
    if _matches(key, _ENGINES):
        if value not in (None, "megatron", "sglang"):
            result.replaced.append(f"{key}={value}")
    elif key in _LENGTHS:
        yield from [(_LENGTHS[key], value)] if value is not None else []
    elif key == _EXPERT_TP:
        _check_expert_tp(value, read, result)
    elif name == _ULYSSES:
        yield from _context_parallelism(key, value, read, result)
    elif name == "min_lr_ratio":
        if isinstance(value, int | float) and isinstance(lr := read(f"{role}.optim.lr"), int | float):
            yield from [(f"{role}.optim.min_lr", value * lr)] if value else []
        elif value is not None:
            result.faults.append(f"{key}={value} should be a number")
    elif not isinstance(value, bool):
        result.faults.append(f"{key}={value} should be true or false")
    elif name == "use_dynamic_bsz":
        if value:  # as in verl, tokens alone then limit a micro-batch
            yield f"{role}.ppo_micro_batch_size_per_gpu", None
    elif name == "enable_gradient_checkpointing":
        if read(granularity := f"{role}{_OVERRIDE}recompute_granularity") is None:
            yield granularity, "full" if value else "none"
    elif not value:
        if key == "rollout.do_sample":
            result.faults.append(f"{key}=false is greedy decoding, which leaves nothing to learn from")
        yield from [_WHEN_FALSE[key]] if key in _WHEN_FALSE else []


def _implied_dp_attention(read: Callable[[str], Any], result: Translation) -> Iterator[Setting]:
    """Set the rollout's DP if a script gives only an EP above its TP. In verl, a replica's EP is its TP x DP."""
    tp = read("rollout.tensor_model_parallel_size")
    ep = read("rollout.expert_parallel_size")
    if type(tp) is int and type(ep) is int and 0 < tp < ep and ep % tp == 0:
        dp = ep // tp
        result.remarks.append(f"rollout.expert_parallel_size={ep} at TP {tp} sets rollout.data_parallel_size={dp}")
        yield "rollout.data_parallel_size", dp


def _check_expert_tp(size: Any, read: Callable[[str], Any], result: Translation) -> None:
    """Refuse an expert TP other than SGLang's, which divides each expert over the ranks that EP leaves."""
    tp, dp, ep = (read(f"rollout.{kind}_parallel_size") for kind in ("tensor_model", "data", "expert"))
    if size is None or not all(type(each) is int and each > 0 for each in (tp, dp, ep)):
        return
    if size == tp * dp // ep:
        result.unused[_ARE_OFF].append(_EXPERT_TP)
    else:
        result.faults.append(
            f"{_EXPERT_TP}={size} cannot be had: it is the rollout's TP x DP over rollout.expert_parallel_size, "
            f"which is {tp * dp // ep}"
        )


def _context_parallelism(key: str, size: Any, read: Callable[[str], Any], result: Translation) -> Iterator[Setting]:
    """Map the size of FSDP's sequence parallelism. verl's configs have it in several places, with 1 where it is off."""
    sections = ("critic", "ref", "reward.reward_model")
    section = next((section for section in sections if key.startswith(f"{section}.")), "actor")
    ours = f"{section}.megatron.context_parallel_size"
    if size in (None, 1):
        return
    if ours not in result.given:
        result.remarks.append(f"{key}={size} sets {ours}")
        yield ours, size
    elif read(ours) != size:
        result.remarks.append(f"{key}={size} is passed over, since {ours}={read(ours)} is set")


def _renamed(key: str) -> str:
    for old, new in _RULES["renamed"].items():
        if key == old or key.startswith(f"{old}."):
            return _renamed(new + key.removeprefix(old))
    return features.renamed_teacher_key(key)


def _missing(key: str) -> tuple[str, list[Any]] | None:
    rules = ((feature, pattern, off) for feature, keys in _RULES["missing"].items() for pattern, off in keys.items())
    return next(((feature, off) for feature, pattern, off in rules if fnmatchcase(key, pattern)), None)


def _reason(key: str) -> str | None:
    return next((reason for reason, patterns in _RULES["no_meaning"].items() if _matches(key, patterns)), None)


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
