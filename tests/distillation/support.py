"""Distillation's losses on whole logits in plain transformers, and the same pass in the engine."""

from functools import partial

import torch
import torch.distributed as dist

from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.losses import with_distillation
from megaflow.algorithms.readout import Readout
from megaflow.algorithms.supervised import likelihood_loss
from megaflow.batch import Batch
from megaflow.config.schema.distillation import DistillationLossConfig
from megaflow.engines.megatron import distributions
from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.support.ranks import run_ranks
from tests.training.harness import OPTIM, own_rows, ragged_batch, whole_gradients

# Another family, width and depth than the students', with padding beyond their vocabulary.
TEACHER = dict(family="qwen2", hidden_size=48, num_hidden_layers=2, vocab_size=120)
BATCH = ragged_batch(0)
TEMPERATURES = 0.7, 1.3
KINDS = {"forward_kl_exact": "forward_kl", "reverse_kl_exact": "reverse_kl", "forward_kl_topk": "at_teachers_top"}


def distributions_of(model, prompt, response, temperature, vocab=None):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits[:, :vocab] / temperature).log_softmax(-1)


def divergences(student, teacher, prompt, response, mode, temperatures=(1, 1), top_k=5):
    """Each response token's, with its gradient."""
    own = distributions_of(student, prompt, response, temperatures[0])
    with torch.no_grad():
        theirs = distributions_of(teacher, prompt, response, temperatures[1], own.shape[1] if "exact" in mode else None)
    if mode == "forward_kl_exact":
        return torch.nn.functional.kl_div(own, theirs, log_target=True, reduction="none").sum(1)
    if mode == "reverse_kl_exact":
        return torch.nn.functional.kl_div(theirs, own, log_target=True, reduction="none").sum(1)
    if mode == "forward_kl_topk":
        top, ids = theirs[:, : own.shape[1]].topk(top_k)
        return (top.exp() * (top - own.gather(1, ids))).sum(1).relu()
    tokens = torch.tensor(response)[:, None]
    gap = (own.gather(1, tokens) - theirs.gather(1, tokens))[:, 0]
    return {"k1": gap, "k2": gap**2 / 2, "k3": (-gap).exp() + gap - 1}[mode]


def read_out(model, case, batch, readout, temperature):
    distributions.CHUNK_TOKENS = 7
    engine = Engine(model, case.config, case.dtype)
    rows = own_rows(engine, batch)
    outputs = engine.infer(batch.select(rows), case.limits, temperature, readout=readout)
    return (rows, outputs) if dist.get_rank() in engine.layout.output_ranks() else None


def distil(model, case, teachers, batch, keys, readout, temperature):
    distributions.CHUNK_TOKENS = 7
    engine = Engine(model, case.config, case.dtype, OPTIM)
    for teacher in teachers:
        engine.head.load_teacher(teacher, case.dtype, engine.device)
    engine.reside(weights=False, state=False)
    engine.reside(weights=True, state=True)
    aggregate = Aggregation.over(batch["response_mask"])
    loss = partial(with_distillation, aggregate=aggregate, config=keys, task_loss=likelihood_loss, task_weight=0)
    shares = engine.backward(batch.select(own_rows(engine, batch)), loss, case.limits, temperature, readout)
    return (shares if dist.get_rank() in engine.layout.output_ranks() else {}), whole_gradients(engine)


def run_both(student, case, teacher, teachers_case, mode, temperatures=TEMPERATURES):
    """The student's metrics, and its gradients by rank."""
    readout = Readout("top_k", 5, 101) if mode == "forward_kl_topk" else Readout("hidden_states")
    teacher = Model.find(str(teacher))
    ranks = run_ranks(teachers_case.world, read_out, teacher, teachers_case, BATCH, readout, temperatures[1])
    parts, outputs = zip(*filter(None, ranks), strict=True)
    columns = {f"teacher_{name}": column for name, column in Batch.merge(outputs, parts).columns.items()}
    batch = BATCH.join(**columns, teacher_index=BATCH["responses"].like(0 * BATCH["responses"].values))
    keys = DistillationLossConfig(mode, use_task_rewards=False)
    own = Readout(KINDS[mode], teacher_temperature=temperatures[1])
    ranks = run_ranks(case.world, distil, Model.find(str(student)), case, [teacher], batch, keys, own, temperatures[0])
    shares, gradients = zip(*ranks, strict=True)
    return {name: sum(each.get(name, 0) for each in shares) for name in max(shares, key=len)}, gradients


def dense(student, teacher, mode):
    from tests.support import oracle

    model, teacher = oracle.load(student), oracle.load(teacher)
    rows = zip(BATCH["prompts"].tolist(), BATCH["responses"].tolist(), strict=True)
    by_token = torch.cat([divergences(model, teacher, *row, mode, TEMPERATURES) for row in rows])
    loss = by_token[BATCH["response_mask"].values].mean()
    loss.backward()
    return loss.item(), oracle.as_saved(model, lambda parameter: parameter.grad)
