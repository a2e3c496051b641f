"""The Megatron engine. It needs neither Ray, SGLang nor Hydra, and runs on a CPU where no GPU is visible."""

import logging

import torch

from megaflow.engines.megatron import cpu as on_cpu
from megaflow.engines.megatron import on_gpu
from megaflow.engines.megatron.kernels.products import add_weight_gradient
from megaflow.internals.megatron import supply_weight_gradient_kernel

logging.getLogger("megatron").setLevel(logging.ERROR)
if torch.cuda.is_available():
    on_gpu.import_megatron()
else:
    on_cpu.import_megatron()
supply_weight_gradient_kernel(add_weight_gradient)  # apex's is one matrix product, which torch can make too
