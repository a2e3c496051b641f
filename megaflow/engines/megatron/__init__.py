"""The Megatron engine. It needs neither Ray, SGLang nor Hydra, and runs on a CPU where no GPU is visible."""

import logging

import torch

from megaflow.cpu import megatron as on_cpu
from megaflow.engines.megatron import on_gpu

logging.getLogger("megatron").setLevel(logging.ERROR)
if torch.cuda.is_available():
    on_gpu.import_megatron()
else:
    on_cpu.import_megatron()
