"""The device that a run uses, and the dtype that suits it."""

import os

import torch

from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.tracking.console import notice
from megaflow.tracking.gpus import survey_gpus


def choose_device(config: Config, samples: bool = True, is_plan: bool = False) -> str:
    """Return the device that the run uses.

    On a cluster the driver's own node may have no GPU, so what is here proves nothing.
    """
    asked = config.trainer.device
    is_here = torch.cuda.is_available()
    on_cluster = bool(os.environ.get("RAY_ADDRESS"))
    if is_plan:
        asked = planned_device(config)
        on_cluster = True
    if asked == "cuda" and not is_here:
        if not on_cluster:
            raise UserError(
                "trainer.device=cuda, but PyTorch finds no GPU here; check the driver, or use trainer.device=cpu"
            )
        if config.trainer.n_gpus_per_node is None:
            raise UserError("set trainer.n_gpus_per_node: this node has no GPUs to count")
    if samples and config.model.dtype in ("float32", "fp32") and (asked == "cuda" or (asked == "auto" and is_here)):
        raise UserError("SGLang's GPU kernels do not take model.dtype=float32; use bfloat16, or trainer.device=cpu")
    if asked == "auto" and on_cluster and not is_here:
        notice(
            "the driver's node has no GPU, so this run is on CPUs; set trainer.device=cuda to use the cluster's GPUs"
        )
    return asked if asked != "auto" else "cuda" if is_here else "cpu"


def planned_device(config: Config) -> str:
    """Return the device that a plan is for.

    On a login node, a config that counts or sizes its GPUs is taken to be for GPUs.
    """
    trainer = config.trainer
    if trainer.device != "auto":
        return trainer.device
    return "cuda" if torch.cuda.is_available() or trainer.n_gpus_per_node or trainer.gpu_memory_gb else "cpu"


def runs_on_gpus_here(config: Config) -> bool:
    """Say whether a decided config is for this one machine's GPUs."""
    is_one_node = config.trainer.nnodes == 1 and not os.environ.get("RAY_ADDRESS")
    return config.trainer.device == "cuda" and is_one_node and torch.cuda.is_available()


def card_bytes(config: Config, is_plan: bool) -> float | None:
    """Return a card's memory. It is None on a CPU, and for a run whose GPUs are elsewhere and of no stated size."""
    if config.trainer.device != "cuda":
        return None
    if config.trainer.gpu_memory_gb:
        return config.trainer.gpu_memory_gb * 2**30
    return min((card.total for card in survey_gpus().cards), default=80 * 2**30 if is_plan else None)


def choose_dtype(config: Config, device: str) -> str:
    names = {"auto": "bfloat16" if device == "cuda" else "float32", "fp32": "float32", "bf16": "bfloat16"}
    return names.get(config.model.dtype, config.model.dtype)
