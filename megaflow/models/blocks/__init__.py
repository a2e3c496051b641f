"""The blocks that the families are made of. Those of a Llama-like family can be imported from here."""

from megaflow.models.blocks.attention import DECODER, QK_NORM, QKV_BIAS
from megaflow.models.blocks.frame import EMBEDDING, LM_HEAD, VALUE_HEAD
from megaflow.models.blocks.mlp import DENSE_MLP, mixture_of_experts

__all__ = ["DECODER", "DENSE_MLP", "EMBEDDING", "LM_HEAD", "QKV_BIAS", "QK_NORM", "VALUE_HEAD", "mixture_of_experts"]
