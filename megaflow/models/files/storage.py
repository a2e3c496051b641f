"""How a model's files hold its weights: under which names, in which sections, and with experts single or stacked."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.models.blocks import EMBEDDING, LM_HEAD
from megaflow.models.files.tiles import Shape, Tiled, put
from megaflow.models.spec import ModelSpec, Weight

# How the names begin in a plain model, and in the two spellings of one with a vision tower.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")


class Slab(NamedTuple):
    """The weights that make up a stored tensor, or one expert's part of a stacked one."""

    name: str
    expert: int | None  # if the tensor is a stack
    weights: list[Weight]

    def shape(self, spec: ModelSpec) -> Shape:
        kind = self.weights[0].kind
        shape = put(spec.shape(kind), 0, sum(spec.shape(weight.kind)[0] for weight in self.weights))
        if kind.stored_as == "convolution":
            return shape[0], 1, shape[1]
        return shape[::-1] if kind.stored_as == "transposed" else shape

    def cut(self, spec: ModelSpec, stored: Tiled) -> Iterator[tuple[Weight, Tiled]]:
        """Yield each weight as a part of the stored slab."""
        kind = self.weights[0].kind
        if kind.stored_as != "plain":
            stored = stored.with_axes(0, 2) if kind.stored_as == "convolution" else stored.with_axes(1, 0)
        if len(self.weights) == 1:
            yield self.weights[0], stored
            return
        groups = self._groups(spec)
        period = stored.shape[0] // groups
        start = 0
        for weight in self.weights:
            shape = spec.shape(weight.kind)
            run = shape[0] // groups
            origin = (0,) * len(shape)
            runs = [(put(origin, 0, n * run), stored.narrow(0, n * period + start, run)) for n in range(groups)]
            yield weight, Tiled.of(shape, runs)
            start += run

    def join(self, spec: ModelSpec, tensors: list[Tensor]) -> Tensor:
        """Return the slab as it is stored, from its weights in their order."""
        joined = tensors[0]
        if len(tensors) > 1:
            joined = torch.cat([tensor.unflatten(0, (self._groups(spec), -1)) for tensor in tensors], 1).flatten(0, 1)
        return joined.T if self.weights[0].kind.stored_as == "transposed" else joined.view(self.shape(spec))

    def _groups(self, spec: ModelSpec) -> int:
        size = self.weights[0].kind.groups
        return spec.size(size) if size else 1


@dataclass(frozen=True)
class Storage:
    """What differs between the files of models that have the same config."""

    prefix: str = _PREFIXES[0]
    stacks_experts: bool = False

    @classmethod
    def of(cls, names: Collection[str], spec: ModelSpec) -> "Storage":
        """Tell it from the names of the stored tensors."""
        prefix = next((each for each in _PREFIXES if cls(each).rename(EMBEDDING.name) in names), _PREFIXES[0])
        stacks = (
            cls(prefix).rename(kind.stack.format(layer=number))
            for number, layer in enumerate(spec.layer_specs)
            for kind in layer.kinds
            if kind.stack
        )
        return cls(prefix, any(name in names for name in stacks))

    def as_published(self, spec: ModelSpec) -> "Storage":
        """Return the nearest form that the family's files may have. In memory, transformers stacks all experts."""
        rule = spec.architecture.stacks_experts
        return Storage(self.prefix, self.stacks_experts if rule == "maybe" else rule == "always")

    def rename(self, name: str) -> str:
        """Return the stored name of what the weight map calls `name`."""
        if name == LM_HEAD.name:
            return f"language_model.{name}" if self.prefix.startswith("language_model.") else name
        return self.prefix + name.removeprefix("model.") if name.startswith("model.") else name

    def slabs(self, spec: ModelSpec) -> list[Slab]:
        slabs: dict[tuple[str, int | None], list[Weight]] = {}
        for weight in spec.weights():
            stack = weight.kind.stack if self.stacks_experts else None
            name = (stack or weight.kind.tensor).format(layer=weight.layer, expert=weight.expert)
            slabs.setdefault((self.rename(name), weight.expert if stack else None), []).append(weight)
        return [Slab(name, expert, weights) for (name, expert), weights in slabs.items()]

    def shapes(self, spec: ModelSpec) -> dict[str, Shape]:
        """Return the shape of each stored tensor that is trained."""
        return {
            slab.name: slab.shape(spec) if slab.expert is None else (spec.experts, *slab.shape(spec))
            for slab in self.slabs(spec)
            if not slab.expert
        }

    def weights_in(self, stored: dict[str, Tiled], spec: ModelSpec) -> dict[Weight, Tiled]:
        """Return the weights that are in these stored tensors, whose shapes are known to be right."""
        weights: dict[Weight, Tiled] = {}
        stacks: dict[str, list[Tiled]] = {}
        for slab in self.slabs(spec):
            if slab.name not in stored:
                continue
            if slab.expert == 0:
                stacks[slab.name] = stored[slab.name].unbind()
            weights.update(slab.cut(spec, stored[slab.name] if slab.expert is None else stacks[slab.name][slab.expert]))
        return weights


def untrained_among(stored: dict[str, Tiled], spec: ModelSpec) -> dict[str, Tiled]:
    """Return the stored tensors that are carried along unchanged, such as a vision tower's."""
    beginnings = tuple(beginning.format(layers=spec.layers) for beginning in spec.architecture.untrained)
    return {name: tensor for name, tensor in stored.items() if name.startswith(beginnings)}


def tensor_faults(expected: dict[str, Shape], stored: dict[str, Tiled], family: str) -> Iterator[str]:
    """Yield how the stored tensors differ from the architecture's own list."""
    for name, shape in expected.items():
        if name not in stored:
            yield f"the tensor {name} is missing"
        elif stored[name].shape != shape:
            yield f"the tensor {name} has the shape {stored[name].shape}, but config.json implies {shape}"
    for name in stored:
        if name not in expected and not name.endswith("rotary_emb.inv_freq"):
            yield f"the tensor {name} is unknown in a {family} model"
