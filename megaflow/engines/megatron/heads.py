"""What the last pipeline stage makes of the hidden states, at the trained positions only."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megaflow.engines.megatron.logprobs import Vocabulary, log_probs_and_entropy
from megaflow.engines.megatron.packing import Pack
from megaflow.models.spec import ModelSpec

OUTPUTS = {"language": ("log_probs", "entropy"), "value": ("predictions",)}


def apply_head(
    model: GPTModel, spec: ModelSpec, hidden: Tensor, pack: Pack, temperatures: Tensor
) -> tuple[Tensor, ...]:
    """`hidden` is [tokens, 1, size], or this rank's share of the tokens under sequence parallelism."""
    is_language = spec.head == "language"
    is_scattered = model.config.sequence_parallel
    if is_scattered:
        # Each rank has a part of the language head's gradient, but the whole of the value head's.
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=is_language)
    hidden = hidden[:, 0].index_select(0, pack.predictors)
    if not is_language:
        return (torch.nn.functional.linear(hidden.float(), model.value_head.weight.float())[:, 0],)

    if not is_scattered:
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
    weight = model.shared_embedding_or_output_weight() if spec.tied else model.output_layer.weight
    group = parallel_state.get_tensor_model_parallel_group()
    first = group.rank() * len(weight)
    vocabulary = Vocabulary(first, min(max(spec.vocab - first, 0), len(weight)), group)
    return log_probs_and_entropy(hidden, weight, pack.labels, temperatures, vocabulary)
