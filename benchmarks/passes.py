"""One training pass over the same random tokens, in megaflow's engine and in transformers."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers

from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.supervised import likelihood_loss
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.megatron import OptimConfig, TrainedMegatronConfig
from megaflow.models.hub import Model
from megaflow.packing.balance import PackLimits


class Work(NamedTuple):
    prompts: int
    prompt_tokens: int
    samples: int
    response_tokens: int

    def batch(self, vocab: int) -> Batch:
        generator = torch.Generator().manual_seed(0)

        def tokens(rows: int, length: int) -> Ragged:
            return Ragged(torch.randint(vocab, (rows * length,), generator=generator).int(), [length] * rows)

        batch = Batch(prompts=tokens(self.prompts, self.prompt_tokens)).repeat(self.samples)
        responses = tokens(len(batch), self.response_tokens)
        return batch.join(responses=responses, response_mask=responses.like(responses.values >= 0))


class Ours:
    def __init__(self, folder: Path, dtype: torch.dtype, limits: PackLimits) -> None:
        from megaflow.engines.megatron.engine import Engine

        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(
            backend, init_method=f"file://{tempfile.mkdtemp(dir=folder)}/store", rank=0, world_size=1
        )
        self.engine = Engine(Model.find(str(folder)), TrainedMegatronConfig(), dtype, OptimConfig(lr=0))
        self._limits = limits

    def backward(self, batch: Batch) -> float:
        loss = partial(likelihood_loss, aggregate=Aggregation.over(batch["response_mask"]))
        return self.engine.backward(batch, loss, self._limits)["loss"]

    def update(self) -> float:
        """Returns the gradient's norm."""
        return self.engine.optimizer.step(lr=0)


class Transformers:
    """SDPA, in micro-batches of equal rows, so nothing is padding."""

    def __init__(self, folder: Path, dtype: torch.dtype, max_tokens: int, full_logits: bool) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
        self._model: Any = model.to("cuda" if torch.cuda.is_available() else "cpu")
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
        self._max_tokens, self._full_logits = max_tokens, full_logits

    def backward(self, batch: Batch) -> float:
        self._optimizer.zero_grad(set_to_none=False)
        ids = torch.cat([batch["prompts"].padded(), batch["responses"].padded()], 1).to(self._model.device, torch.long)
        trained, total = batch["responses"].lengths[0], 0.0
        for rows in ids.split(max(self._max_tokens // ids.shape[1], 1)):
            loss = self._summed_loss(rows, trained) / len(batch["responses"].values)
            loss.backward()
            total += loss.detach()
        return float(total)

    def _summed_loss(self, rows: torch.Tensor, trained: int) -> torch.Tensor:
        logits = self._model(rows, use_cache=False, logits_to_keep=0 if self._full_logits else trained + 1).logits
        chosen = logits[:, -trained - 1 : -1].float().flatten(0, 1)
        return torch.nn.functional.cross_entropy(chosen, rows[:, -trained:].flatten(), reduction="sum")

    def update(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        return float(norm)


class Liger(Transformers):
    """The same with Liger's layers and its fused head, which makes no logits. `liger_kernel` has to be on the path."""

    def __init__(self, folder: Path, dtype: torch.dtype, max_tokens: int) -> None:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, _apply_liger_kernel_to_instance

        super().__init__(folder, dtype, max_tokens, full_logits=False)
        _apply_liger_kernel_to_instance(model=self._model)
        self._head = LigerFusedLinearCrossEntropyLoss(reduction="sum")

    def _summed_loss(self, rows: torch.Tensor, trained: int) -> torch.Tensor:
        hidden = self._model.model(rows, use_cache=False).last_hidden_state
        chosen = hidden[:, -trained - 1 : -1].flatten(0, 1)
        return self._head(self._model.lm_head.weight, chosen, rows[:, -trained:].flatten())
