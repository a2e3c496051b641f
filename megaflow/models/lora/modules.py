"""The modules of a model that can have an adapter, named and shaped as transformers has them in memory."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megaflow.errors import UserError, refuse
from megaflow.models.architecture import Kind, Target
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
