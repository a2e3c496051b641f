"""The Megatron engine. It needs neither Ray, SGLang nor Hydra, and runs on a CPU where no GPU is visible."""

import logging

import torch

from megaflow.cpu.megatron import import_megatron

logging.getLogger("megatron").setLevel(logging.ERROR)
if not torch.cuda.is_available():
    import_megatron()
