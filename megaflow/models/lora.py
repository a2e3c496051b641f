"""LoRA as plain data: which modules have adapters, their files in PEFT's format, and the base that they belong to.

Modules are named and shaped as transformers has them in memory. A factor is named `MODULE.lora_A` or `MODULE.lora_B`.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaflow.checkpoint.manifest import TENSORS, read_manifest
from megaflow.errors import UserError, refuse
from megaflow.models.architecture import Kind, Lora, Target
from megaflow.models.blocks import LM_HEAD, VALUE_HEAD
from megaflow.models.files import ADAPTER_CONFIG, Tiled, list_tensors
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec

ALL_LINEAR = "all-linear"
_GATE_AND_UP = "gate_up_proj"
# Megatron's names for its fused layers, with the modules that each stands for.
_MEGATRON_NAMES = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_q": ("q_proj",),
    "linear_k": ("k_proj",),
    "linear_v": ("v_proj",),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj", _GATE_AND_UP),
    "linear_fc1_gate": ("gate_proj",),
    "linear_fc1_up": ("up_proj",),
    "linear_fc2": ("down_proj",),
    "linear_q_proj": ("q_proj",),
    "linear_q_down_proj": ("q_a_proj",),
    "linear_q_up_proj": ("q_b_proj",),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa",),
    "linear_kv_up_proj": ("kv_b_proj",),
    "in_proj": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba"),
}

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WRAPPERS = "base_model.model."
_HEAD_KEY = _WRAPPERS + VALUE_HEAD.name
_OTHER_PREFIXES = re.compile(r"(?<=^base_model\.model\.)(model\.language_model|language_model\.model)\.")
# Options of PEFT's that change what an adapter computes, and that leave no tensor to show it.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "arrow_config")
# These starts also change the base, so the adapter is wrong on the original.
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_FAULTS_SHOWN = 4


# The modules that can have an adapter.


def adaptable(spec: ModelSpec) -> dict[str, Target]:
    """Return the projections of attention, MLPs and experts by their names, each with a rank of 0."""
    kinds: dict[tuple[str, int], list[Kind]] = {}
    for layer, layer_spec in enumerate(spec.layer_specs):
        for kind in filter(_is_projection, layer_spec.kinds):
            name = (kind.stack or kind.tensor).format(layer=layer).removesuffix(".weight")
            kinds.setdefault((name, layer), []).append(kind)
    return {name: Target(name, layer, tuple(its)) for (name, layer), its in kinds.items()}


def _is_projection(kind: Kind) -> bool:
    is_gate = kind.megatron.endswith(("router.weight", "gate_weight"))
    return len(kind.shape) == 2 and kind.stored_as != "convolution" and not is_gate


def chosen_modules(spec: ModelSpec, wanted: Sequence[str], excluded: Sequence[str], section: str) -> list[Target]:
    """Return the modules that the keys below `section` choose. As in PEFT, a pattern is a name's end or a regex."""
    modules = list(adaptable(spec).values())
    try:
        chosen = [module for module in modules if _is_among(module, wanted) and not _is_among(module, excluded)]
        unmatched = [pattern for pattern in wanted if not any(_touches(module, pattern) for module in modules)]
    except re.error as error:
        raise UserError(f"{section} has the pattern {error.pattern!r}, which is no regex: {error}") from None
    refuse(_half_chosen(modules, {"target_modules": wanted, "exclude_modules": excluded}, section))
    # verl's default lists Megatron's layers, of which a family may lack some.
    faults = [f"has {pattern!r}, which matches nothing" for pattern in unmatched if pattern not in _MEGATRON_NAMES]
    if not chosen and not faults:
        faults.append("leaves no module to train")
    names = ", ".join(dict.fromkeys(module.name.split(".", 3)[3] for module in modules))
    refuse(f"{section}.target_modules {fault}; a layer of this model can have adapters on {names}" for fault in faults)
    return chosen


def _half_chosen(modules: list[Target], patterns_by_key: dict[str, Sequence[str]], section: str) -> Iterator[str]:
    for key, patterns in patterns_by_key.items():
        touched = (module for module in modules if any(_touches(module, pattern) for pattern in patterns))
        if not all(_is_among(module, patterns) for module in touched):
            yield f"{section}.{key} should have both gate_proj and up_proj, or neither: the experts fuse the two"


def _is_among(module: Target, patterns: Sequence[str]) -> bool:
    def has(name: str) -> bool:
        return any(_matches(name, pattern) for pattern in patterns)

    return has(module.name) or all(any(map(has, names)) for names in _names_of_parts(module))


def _touches(module: Target, pattern: str) -> bool:
    names = [module.name, *(name for names in _names_of_parts(module) for name in names)]
    return any(_matches(name, pattern) for name in names)


def _names_of_parts(module: Target) -> list[list[str]]:
    """Return the names of what a module fuses. Experts' matrices are also known by their names in the files."""
    if not module.is_of_experts:
        return [[module.name]]
    experts, _, last = module.name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if last == _GATE_AND_UP else [last]
    in_files = [kind.tensor.removesuffix(".weight").rpartition(".")[2] for kind in module.kinds]
    return [[f"{experts}.{part}", f"{experts}.{in_files[index % len(in_files)]}"] for index, part in enumerate(parts)]


def _matches(name: str, pattern: str) -> bool:
    if pattern == ALL_LINEAR or name.rpartition(".")[2] in _MEGATRON_NAMES.get(pattern, ()):
        return True
    return any(each.endswith(f".{pattern}") or re.fullmatch(pattern, each) for each in spellings_of(name))


def spellings_of(name: str) -> tuple[str, str]:
    """Return a module's name in a text model, and in a model that has the text model as one of its parts."""
    return name, name.replace("model.", "model.language_model.", 1)


def factor_shapes(spec: ModelSpec, target: Target) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of an adapter's A and B. Those of experts have the experts along a first axis."""
    experts = (spec.experts,) if target.is_of_experts else ()
    inputs = spec.shape(target.kinds[0])[1]
    outputs = sum(spec.shape(kind)[0] for kind in target.kinds)
    return (*experts, target.rank, inputs), (*experts, outputs, target.rank)


def rows_of_sections(spec: ModelSpec, target: Target) -> dict[Kind, Tensor]:
    """Return the rows of B that belong to each section of the module."""
    sizes = [spec.shape(kind)[0] for kind in target.kinds]
    groups = spec.size(target.kinds[0].groups) if target.kinds[0].groups else 1
    sections = torch.arange(sum(sizes)).view(groups, -1).split([size // groups for size in sizes], 1)
    return {kind: rows.flatten() for kind, rows in zip(target.kinds, sections, strict=True)}


# Adapters as PEFT stores them.


def read_lora(folder: Path, spec: ModelSpec) -> Lora:
    """Read and check the adapter in a folder. All of its tensors must have a place in the model."""
    if not (folder / ADAPTER_CONFIG).is_file() or not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"it should have {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}, as PEFT saves them")
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        refuse(_option_faults(config))
        stored = _stored_tensors(folder)
        targets = tuple(_targets(config, stored, spec))
        lora = Lora(int(config["r"]), float(config["lora_alpha"]), targets, bool(config.get("use_rslora")), folder)
    except (ValueError, KeyError, TypeError, AttributeError, re.error) as error:
        raise UserError(f"{ADAPTER_CONFIG} is damaged ({error!r})") from None
    refuse(list(_tensor_faults(lora, stored, spec))[:_FAULTS_SHOWN])
    return lora


def read_factors(lora: Lora, spec: ModelSpec, names: set[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield some of the starting adapter's factors, whole, and its value head if it has one that is asked for."""
    assert lora.folder is not None
    stored = _stored_tensors(lora.folder)
    for name, key in _keys(lora.targets).items():
        if name in names:
            factor = stored[key].read()
            yield name, _unstacked(factor, name, spec.experts) if ".experts." in name else factor
    if VALUE_HEAD.name in names and _HEAD_KEY in stored:
        yield VALUE_HEAD.name, stored[_HEAD_KEY].read()


def peft_keys(model: Model) -> dict[str, str]:
    """Return the key that each trained tensor has in PEFT's file, for the class that loads the model's folder."""
    assert model.spec.lora is not None
    prefix = _WRAPPERS + _prefix_in_memory(model)
    keys = {name: key.replace(f"{_WRAPPERS}model.", prefix) for name, key in _keys(model.spec.lora.targets).items()}
    return keys | ({VALUE_HEAD.name: _HEAD_KEY} if model.spec.head == "value" else {})


def as_stored(factor: Tensor, name: str) -> Tensor:
    """PEFT has all experts' factors in one matrix. In A they follow one another, and in B they alternate."""
    if factor.ndim < 3:
        return factor
    return factor.flatten(0, 1) if name.endswith("lora_A") else factor.permute(1, 2, 0).flatten(1)


def _unstacked(matrix: Tensor, name: str, experts: int) -> Tensor:
    if name.endswith("lora_A"):
        return matrix.unflatten(0, (experts, -1))
    return matrix.unflatten(1, (-1, experts)).permute(2, 0, 1)


def peft_config(model: Model) -> dict[str, Any]:
    lora = model.spec.lora
    assert lora is not None
    by_name = {_prefix_in_memory(model) + target.name.removeprefix("model."): target for target in lora.targets}
    modules = [name for name, target in by_name.items() if not target.is_of_experts]
    is_classifier = model.spec.head == "value"
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_classifier else "CAUSAL_LM",
        "base_model_name_or_path": lora.base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "use_rslora": lora.is_rank_stabilized,
        "target_modules": _short_names(modules, model),
        "target_parameters": [name for name in by_name if name not in modules] or None,
        "rank_pattern": {re.escape(name): its.rank for name, its in by_name.items() if its.rank != lora.rank},
        "alpha_pattern": {re.escape(name): its.alpha for name, its in by_name.items() if its.alpha != lora.alpha},
        "modules_to_save": ["score"] if is_classifier else None,
        "inference_mode": True,
    }


def _short_names(modules: list[str], model: Model) -> list[str]:
    """Return names such as `q_proj`, which inference servers expect, if PEFT would choose the same modules by them."""
    short = list(dict.fromkeys(name.rpartition(".")[2] for name in modules))
    chosen = [name for name in adaptable(model.spec) if name.rpartition(".")[2] in short]
    return short if chosen == modules and not model.spec.experts else modules


def _prefix_in_memory(model: Model) -> str:
    return "model." if model.storage.prefix == "model." else "model.language_model."


def _stored_tensors(folder: Path) -> dict[str, Tiled]:
    stored = list_tensors([folder / ADAPTER_WEIGHTS])
    return {_OTHER_PREFIXES.sub("model.", key): tensor for key, tensor in stored.items()}


def _keys(targets: tuple[Target, ...]) -> dict[str, str]:
    """PEFT wraps a layer's experts once for each of their matrices, so the first one's key has `base_layer` in it."""
    names = {target.name for target in targets}
    keys: dict[str, str] = {}
    for target in targets:
        module = target.name
        if target.is_of_experts:
            module, _, matrix = module.rpartition(".")
            if matrix != "down_proj" and f"{module}.down_proj" in names:
                module += ".base_layer"
        keys |= {f"{target.name}.{factor}": f"{_WRAPPERS}{module}.{factor}.weight" for factor in ("lora_A", "lora_B")}
    return keys


def _option_faults(config: dict[str, Any]) -> Iterator[str]:
    if config.get("peft_type") != "LORA":
        yield f"its peft_type is {config.get('peft_type')}, and only LORA can be trained"
    yield from (f"it has {option}, and only plain LoRA can be trained" for option in _VARIANTS if config.get(option))
    if str(config.get("init_lora_weights")).startswith(_STARTS_THAT_CHANGE_THE_BASE):
        yield f"it began as {config['init_lora_weights']}, which changes the base; have PEFT convert it to plain LoRA"


def _targets(config: dict[str, Any], stored: dict[str, Tiled], spec: ModelSpec) -> Iterator[Target]:
    """Yield the modules that have tensors in the file. Those tell which of the experts' matrices are meant."""
    for name, module in adaptable(spec).items():
        wrapped = name.rpartition(".")[0] if module.is_of_experts else name
        inner = f"{_WRAPPERS}{wrapped}.base_layer.lora_A.weight"
        outer = f"{_WRAPPERS}{wrapped}.lora_A.weight"
        if outer not in stored:
            continue
        if module.is_of_experts and inner not in stored and not _is_listed(module, config):
            continue
        rank = _by_pattern(config.get("rank_pattern"), name, config["r"])
        alpha = _by_pattern(config.get("alpha_pattern"), name, config["lora_alpha"])
        yield module._replace(rank=int(rank), alpha=float(alpha))


def _is_listed(experts: Target, config: dict[str, Any]) -> bool:
    endings = [name.rpartition("language_model.")[2] for name in config.get("target_parameters") or ()]
    return any(f".{experts.name}".endswith(f".{ending}") for ending in endings)


def _by_pattern(patterns: dict[str, float] | None, name: str, default: float) -> float:
    for pattern, value in (patterns or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", spelling) for spelling in spellings_of(name)):
            return value
    return default


def _tensor_faults(lora: Lora, stored: dict[str, Tiled], spec: ModelSpec) -> Iterator[str]:
    keys = _keys(lora.targets)
    expected = {_HEAD_KEY: spec.shape(VALUE_HEAD)} if spec.head == "value" and _HEAD_KEY in stored else {}
    for target in lora.targets:
        (*experts, rank, inputs), (*_, outputs, _) = factor_shapes(spec, target)
        width = rank * (experts[0] if experts else 1)
        expected[keys[f"{target.name}.lora_A"]] = width, inputs
        expected[keys[f"{target.name}.lora_B"]] = outputs, width
    if not stored:
        yield f"{ADAPTER_WEIGHTS} is empty"
    for key, shape in expected.items():
        if key not in stored:
            yield f"the tensor {key} is missing"
        elif stored[key].shape != shape:
            yield f"the tensor {key} has the shape {stored[key].shape}, but this model and the rank imply {shape}"
    for key in (key for key in stored if key not in expected):
        yield (
            f"the tensor {key} has no place here: only the projections of attention, MLPs and stacked experts can "
            "have adapters. To start from this one, merge it with PEFT's merge_and_unload"
        )


# What a checkpoint records of its adapters and their base.


def fingerprint(model: Model) -> str:
    """Hash the first and last rows of every matrix and all of every vector, in bf16. Of the experts, one counts.

    That takes seconds at any size, and does not depend on how the files are cut or on their type.
    """
    digest = hashlib.sha256()
    if model.checkpoint:
        manifest = read_manifest(model.checkpoint)
        files = manifest.get("sha256") or manifest["files"]
        digest.update(repr(sorted(item for item in files.items() if item[0].startswith(TENSORS))).encode())
        return digest.hexdigest()
    unread = (VALUE_HEAD, LM_HEAD) if model.spec.head == "value" else ()
    stored = model.stored_weights()
    for weight in (weight for weight in model.spec.weights() if not weight.expert and weight.kind not in unread):
        tensor = stored[weight]
        parts = [tensor.narrow(0, row, 1) for row in (0, tensor.shape[0] - 1)] if len(tensor.shape) > 1 else [tensor]
        for part in parts:
            digest.update(part.read().bfloat16().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


def as_facts(lora: Lora) -> dict[str, Any]:
    """Return what a checkpoint's manifest says of its adapters."""
    return {
        "base": lora.base,
        "base_fingerprint": lora.base_fingerprint,
        "rank": lora.rank,
        "alpha": lora.alpha,
        "is_rank_stabilized": lora.is_rank_stabilized,
        "modules": {target.name: [target.rank, target.alpha] for target in lora.targets},
    }


def from_facts(facts: dict[str, Any], spec: ModelSpec) -> Lora:
    modules = adaptable(spec)
    targets = tuple(modules[name]._replace(rank=rank, alpha=alpha) for name, (rank, alpha) in facts["modules"].items())
    return Lora(
        facts["rank"],
        facts["alpha"],
        targets,
        facts["is_rank_stabilized"],
        base=facts["base"],
        base_fingerprint=facts["base_fingerprint"],
    )
