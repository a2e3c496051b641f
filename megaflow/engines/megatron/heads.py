"""What the last pipeline stage makes of the hidden states, at the trained positions only."""

from typing import NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megaflow.algorithms.readout import TEACHER_HIDDEN_STATES, TEACHER_INDEX, TEACHER_TOP_IDS, Readout
from megaflow.batch import Batch, moved
from megaflow.checkpoint.manifest import TENSORS
from megaflow.engines.megatron import checkpoint
from megaflow.engines.megatron.distributions import Distribution, exact_kl, log_probs_at, sum_of_squares, top_tokens
from megaflow.engines.megatron.logprobs import Vocabulary, log_probs_and_entropy
from megaflow.engines.megatron.packing import Pack
from megaflow.models.blocks import EMBEDDING, LM_HEAD
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec, Weight
from megaflow.weights.shards import megatron_vocab

_MOST_DISTINCT = 0.95  # of the trained tokens; with more, there are too few repeats to look for


class Repeats(NamedTuple):
    """Samples that begin alike predict the same token from the same place in a pack. The head does that once."""

    distinct: Tensor  # the index of one trained token of each kind
    kinds: Tensor  # for each trained token, its kind's index in `distinct`

    @classmethod
    def of(cls, pack: Pack, temperatures: Tensor, device: torch.device) -> "Repeats | None":
        """Find them in a pack that is on the host. Return None if there are too few to matter."""
        if len(pack.predictors.unique()) >= _MOST_DISTINCT * len(pack.predictors):
            return None
        keys = np.rec.fromarrays([pack.predictors.numpy(), pack.labels.numpy(), temperatures.numpy()])
        _, distinct, kinds = np.unique(keys, return_index=True, return_inverse=True)
        return cls(moved(torch.from_numpy(distinct), device), moved(torch.from_numpy(kinds), device))


class HeadInputs(NamedTuple):
    """A micro-batch as this rank's head needs it. All but the last part is on the host."""

    rows: Batch
    pack: Pack
    temperatures: Tensor  # of this rank's trained tokens
    device_pack: Pack

    def column(self, name: str) -> Tensor:
        """Return a column's values at this rank's trained tokens, on the host."""
        return self.rows[name].values[self.pack.places]


class OutputHead:
    def __init__(self, spec: ModelSpec, keeps_logits: bool = False) -> None:
        self._spec = spec
        self._keeps_logits = keeps_logits
        self.teachers: list[Tensor] = []  # for the exact KL: this rank's rows of each teacher's output weight

    def output_names(self, readout: Readout) -> tuple[str, ...]:
        return readout.outputs if self._spec.head == "language" else ("predictions",)

    def load_teacher(self, teacher: Model, dtype: torch.dtype, device: torch.device) -> None:
        """Read the rows of a teacher's output weight that this rank has of its own. Every rank has to call this."""
        vocabulary = self._vocabulary()
        is_here = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
        rows = megatron_vocab(self._spec, vocabulary.group.size()) // vocabulary.group.size() if is_here else 0
        weight = torch.zeros(rows, teacher.spec.hidden, dtype=dtype, device=device)
        kind = EMBEDDING if teacher.spec.tied else LM_HEAD
        if teacher.checkpoint:
            share = 0, vocabulary.group.rank(), vocabulary.group.size()
            entry = ShardedTensor.from_rank_offsets(kind.megatron, weight, share, allow_shape_mismatch=True)
            checkpoint.load_weights(teacher.checkpoint / TENSORS, {weight: entry} if is_here else {})
        elif is_here and vocabulary.real:
            stored = teacher.stored_weights()[Weight(kind)]
            weight[: vocabulary.real] = stored.narrow(0, vocabulary.first, vocabulary.real).read()
        self.teachers.append(weight)

    def apply(self, model: GPTModel, hidden: Tensor, inputs: HeadInputs, readout: Readout) -> tuple[Tensor, ...]:
        """`hidden` is [tokens, 1, size], or this rank's share of the tokens under sequence parallelism."""
        is_language = self._spec.head == "language"
        is_scattered = model.config.sequence_parallel
        if is_scattered:
            # Each rank has a part of the language head's gradient, but the whole of the value head's.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, is_language)
        hidden = hidden[:, 0].index_select(0, inputs.device_pack.predictors)
        if not is_language:
            return (torch.nn.functional.linear(hidden.float(), model.value_head.weight.float())[:, 0],)

        if not is_scattered:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = model.shared_embedding_or_output_weight() if self._spec.tied else model.output_layer.weight
        temperatures = moved(inputs.temperatures, hidden.device)
        return self._read(Distribution(hidden, weight, temperatures, self._vocabulary()), inputs, readout)

    def _read(self, own: Distribution, inputs: HeadInputs, readout: Readout) -> tuple[Tensor, ...]:
        if readout.kind == "hidden_states":
            return (own.hidden,)
        if readout.kind == "top_k":
            return top_tokens(own, readout.top_k, readout.student_vocab)
        usual = _at_labels(own, inputs, self._keeps_logits)
        if readout.kind == "squares":
            return *usual, sum_of_squares(own)
        if readout.kind == "at_teachers_top":
            return *usual, *log_probs_at(own, moved(inputs.column(TEACHER_TOP_IDS), own.hidden.device))
        return (*usual, self._kl_from_teachers(own, inputs, readout)) if readout.is_exact_kl else usual

    def _kl_from_teachers(self, student: Distribution, inputs: HeadInputs, readout: Readout) -> Tensor:
        device = student.hidden.device
        divergences = student.hidden.new_zeros(len(student.hidden), dtype=torch.float32)
        for index, weight in enumerate(self.teachers):
            tokens = (inputs.column(TEACHER_INDEX) == index).nonzero()[:, 0]
            states = inputs.rows[TEACHER_HIDDEN_STATES].values[inputs.pack.places[tokens], : weight.shape[1]]
            temperatures = torch.full((len(tokens),), readout.teacher_temperature, device=device)
            teacher = Distribution(moved(states, device), weight, temperatures, student.vocabulary)
            tokens = moved(tokens, device)
            taught = student._replace(
                hidden=student.hidden.index_select(0, tokens), temperatures=student.temperatures[tokens]
            )
            divergences = divergences.index_copy(0, tokens, exact_kl(taught, teacher, readout.kind == "reverse_kl"))
        return divergences

    def _vocabulary(self) -> Vocabulary:
        group = parallel_state.get_tensor_model_parallel_group()
        rows = megatron_vocab(self._spec, group.size()) // group.size()
        first = group.rank() * rows
        return Vocabulary(first, min(max(self._spec.vocab - first, 0), rows), group)


def _at_labels(own: Distribution, inputs: HeadInputs, keeps_logits: bool) -> tuple[Tensor, ...]:
    """Return each trained token's log-prob and entropy."""
    labels = inputs.device_pack.labels
    repeats = Repeats.of(inputs.pack, inputs.temperatures, labels.device)
    if repeats is None:
        return log_probs_and_entropy(own.hidden, own.weight, labels, own.temperatures, own.vocabulary, keeps_logits)
    distinct = repeats.distinct
    hidden = own.hidden.index_select(0, distinct)
    temperatures = own.temperatures[distinct]
    outputs = log_probs_and_entropy(hidden, own.weight, labels[distinct], temperatures, own.vocabulary, keeps_logits)
    return tuple(output.index_select(0, repeats.kinds) for output in outputs)
