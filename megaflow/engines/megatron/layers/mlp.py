"""Dense MLPs. Megatron's own fuse their activation through `torch.compile`, which costs the host more."""

from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor
from torch.nn.functional import gelu, linear

from megaflow.engines.megatron.kernels.swiglu import swiglu


class SwiGLU(MLP):
    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        both, _ = self.linear_fc1(hidden)
        return self.linear_fc2(swiglu(both))


class GeGLU(MLP):
    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        both, _ = self.linear_fc1(hidden)
        gate, value = both.chunk(2, -1)
        return self.linear_fc2(gelu(gate, approximate="tanh") * value)


class SharedExpert(SharedExpertMLP):
    def forward(self, hidden: Tensor) -> Tensor:
        both, _ = self.linear_fc1(hidden)
        output, _ = self.linear_fc2(swiglu(both))
        return output if self.gate_weight is None else output * torch.sigmoid(linear(hidden, self.gate_weight))
