"""Read a LoRA run's checkpoint, which has only adapters, and put them together with their base."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.checkpoint.manifest import COMPANIONS, LORA, MANIFEST, TENSORS, read_manifest
from megaflow.errors import UserError
from megaflow.models.blocks import VALUE_HEAD
from megaflow.models.files import Tiled
from megaflow.models.hub import Model, kept_storage, read_spec
from megaflow.models.lora import fingerprint, from_facts, rows_of_sections
from megaflow.models.spec import Weight
from megaflow.offline.convert.torch_dist import read_torch_dist
from megaflow.weights.merging import LowRank


class SavedAdapters(NamedTuple):
    model: Model  # with the checkpoint's config and tokenizer
    tensors: dict[str, Tiled]
    dtype: torch.dtype

    @classmethod
    def of(cls, role: Path) -> "SavedAdapters | None":
        """Return None unless the folder is a role of a LoRA run's checkpoint."""
        manifest = read_manifest(role) if (role / MANIFEST).exists() else {}
        if LORA not in manifest:
            return None
        config = role / COMPANIONS
        spec = read_spec(config, manifest["head"])
        spec = replace(spec, lora=from_facts(manifest[LORA], spec))
        model = Model(config, spec, storage=kept_storage(config, spec))
        return cls(model, read_torch_dist(role / TENSORS), getattr(torch, manifest["dtype"]))

    def find_base(self, name: str | None) -> Model:
        lora = self.model.spec.lora
        assert lora is not None
        try:
            base = Model.find(name or lora.base, self.model.spec.head, "--base" if name else "its base, model.path")
        except UserError as error:
            raise UserError(f"the checkpoint has only adapters, and {error}; name their base with --base") from None
        if fingerprint(base) != lora.base_fingerprint:
            raise UserError(f"{name or lora.base} is not the model that these adapters were trained on")
        return base

    def merged(self, base: dict[Weight, Tiled]) -> dict[Weight, Tiled]:
        """Return the weights with their updates, in the run's type. They are computed as they are read."""
        spec = self.model.spec
        assert spec.lora is not None
        updates: dict[Weight, Callable[[], LowRank]] = {}
        for target in spec.lora.targets:
            factors = [self.tensors[f"{target.name}.{factor}"] for factor in ("lora_A", "lora_B")]
            by_expert = enumerate(zip(*(factor.unbind() for factor in factors), strict=True))
            sections = rows_of_sections(spec, target)
            for expert, (down, up) in by_expert if target.is_of_experts else [(None, factors)]:
                for kind, rows in sections.items():
                    read = partial(_read_update, down, up, rows, spec.lora.scale(target))
                    updates[Weight(kind, target.layer, expert)] = read
        head = {Weight(VALUE_HEAD): self.tensors[VALUE_HEAD.name]} if spec.head == "value" else {}
        stored = base | head
        return {weight: self._in_own_type(weight, stored[weight], updates.get(weight)) for weight in spec.weights()}

    def _in_own_type(self, weight: Weight, base: Tiled, update: Callable[[], LowRank] | None) -> Tiled:
        if weight.kind.is_buffer or (update is None and base.dtype == self.dtype):
            return base

        def merged_rows(first: int, count: int) -> Tensor:
            rows = base.narrow(0, first, count).read().to(self.dtype)
            if update:
                update().add_to(rows, first, 0)
            return rows

        return Tiled.computed(base, base.shape, merged_rows, self.dtype)


def _read_update(down: Tiled, up: Tiled, rows: Tensor, scale: float) -> LowRank:
    return LowRank(down.read(), up.read(), rows, scale)
