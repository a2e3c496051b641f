"""What several tests of rollout share."""

import torch

from megaflow.batch import Batch, Ragged
from megaflow.sampling.messages import Sampling
from tests.support import oracle
from tests.support.runs import on_workers


def prompts(*rows, n=1):
    return Batch(prompts=Ragged.of(rows), row=torch.arange(len(rows))).repeat(n)


def oracle_log_probs(model, batch, temperature=1.0):
    rows = zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)
    return torch.cat([oracle.score(model, *row, temperature)[0] for row in rows]).detach()


def checksums(run):
    """SGLang's own, of each parameter on each TP rank of each replica."""

    def of_replica(worker):
        from sglang.srt.managers.io_struct import CheckWeightsReqInput

        server = worker.engine.server
        request = server.tokenizer_manager.check_weights(CheckWeightsReqInput(action="checksum"))
        success, message, ranks, *_ = server.loop.run_until_complete(request)
        assert success, message
        return [rank["checksums"] for rank in ranks]

    return on_workers(run.rollout, of_replica)


def load_from_files(run, folder):
    replies = on_workers(run.rollout, lambda worker: worker.engine.server.update_weights_from_disk(str(folder), "auto"))
    assert all(reply[0] for reply in replies), replies


def update(run):
    batch = run.rollout.generate(prompts([5, 6, 7, 8], n=16), Sampling(6), 1).result()
    advantages = batch["responses"].like(torch.linspace(-1, 1, len(batch["responses"].values)))
    assert run.actor.update(batch.join(advantages=advantages), 1).result()["actor/grad_norm"] > 0


def separate(actor, rollout):
    return f"placement.pools={{actor:{actor},rollout:{rollout}}}"
