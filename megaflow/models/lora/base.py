"""Tell whether a model is the base that some adapters were trained on, and record both in a checkpoint."""

import hashlib
from typing import Any

import torch

from megaflow.checkpoint.manifest import TENSORS, read_manifest
from megaflow.models.architecture import Lora
from megaflow.models.blocks import LM_HEAD, VALUE_HEAD
from megaflow.models.hub import Model
from megaflow.models.lora.modules import adaptable
from megaflow.models.spec import ModelSpec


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
