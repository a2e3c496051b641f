"""Faults that `docs/tasks/troubleshooting.md` plants, to show how each kind is found."""

import os
import signal
import time

import torch

from megaflow.extend import ACTOR, Batch, Run, flow

_kept: list[torch.Tensor] = []


def hanging(batch: Batch, config: object) -> None:
    """A policy loss that waits for something that never comes."""
    time.sleep(3600)


def killed(batch: Batch, config: object) -> None:
    """A policy loss whose process ends without a word, as when the kernel runs out of memory."""
    os.kill(os.getpid(), signal.SIGKILL)


def leaking_loss(rows: Batch, aggregate: object) -> tuple[torch.Tensor, dict]:
    """SFT's loss, which also keeps 100 GiB of tensors that it does not need."""
    log_probs = rows["log_probs"].values
    for _ in range(200):
        _kept.append(torch.empty(1 << 29, dtype=torch.uint8, device=log_probs.device))
    return aggregate.loss(-log_probs, rows["response_mask"]), {}


@flow([ACTOR], data="conversations")
def leaking(run: Run) -> None:
    for examples in run.steps():
        run.log(run.actor.train(examples, leaking_loss, run.step))
