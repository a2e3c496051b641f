"""The reward role. It scores in the driver, on the main thread, while the pools work on."""

from concurrent.futures import Future
from typing import Any

import torch

from megaflow.batch import Batch
from megaflow.rewards.function import RewardFunction
from megaflow.roles.role import Stage


class Reward:
    def __init__(self, function: RewardFunction, tokenizer: Any, stage: Stage) -> None:
        self._function, self._tokenizer, self._pools = function, tokenizer, stage.pools
        self._truncated_score = function.config.truncated_score

    def close(self) -> None:
        """Called at the end of every run, also of one that failed."""

    def score(self, source: Batch | Future[Batch], phase: str = "reward") -> Future[Batch]:
        scored: Future[Batch] = Future()
        scored.set_result(self._score(source.result() if isinstance(source, Future) else source, phase))
        return scored

    def _score(self, batch: Batch, phase: str) -> Batch:
        """Each response's `score`, its `text`, and the `verdict`: all that the function returned."""
        with self._pools.timed(phase):
            texts = self._tokenizer.batch_decode(batch["responses"].tolist(), skip_special_tokens=True)
            rows = zip(
                batch["origin"], batch["data_source"], texts, batch["ground_truth"], batch["extra_info"], strict=True
            )
            verdicts = [self._function(*row) for row in rows]
            if self._truncated_score is not None:
                for row in batch["truncated"].nonzero()[:, 0].tolist():
                    verdicts[row]["score"] = self._truncated_score
                    if "acc" in verdicts[row]:  # an answer that was cut off is not a right one
                        verdicts[row]["acc"] = 0.0
            return Batch(score=torch.tensor([verdict["score"] for verdict in verdicts]), text=texts, verdict=verdicts)
