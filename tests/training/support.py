"""What several tests of training share."""

import importlib
import sys

import pytest
import torch

from megaflow.batch import Batch, Ragged
from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.support.ranks import run_ranks
from tests.training.harness import (
    OPTIM,
    TEMPERATURE,
    held,
    loss_for,
    own_rows,
)

OFFLOAD = dict(param_offload=True, grad_offload=True, optimizer_offload=True)


def _continue(model, case, batches, target):
    engine = Engine(model, case.config, case.dtype, case.optim())
    if model.checkpoint:
        engine.resume_optimizer()
    for batch in batches:
        engine.reside(weights=False, state=False)
        engine.reside(weights=True, state=True)
        engine.train(batch.select(own_rows(engine, batch)), loss_for(batch), case.limits, OPTIM.lr, TEMPERATURE)
    if target:
        engine.begin_save(target)
        engine.writer.finish()
    return held(engine.slices)


def train_and_save(source, case, batches, target=None):
    """`source` is a model folder or a checkpoint to resume. Returns each rank's parameters."""
    return run_ranks(case.world, _continue, Model.find(str(source)), case, batches, target)


@pytest.fixture(autouse=True)
def plain_oracle(monkeypatch):
    """transformers would take flash-linear-attention's kernels too, even on a CPU."""
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fla", None)
        for family in "qwen3_5", "qwen3_next":
            importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def two_layers(tiny, family):
    changes = dict(num_hidden_layers=2)
    if family == "glm4_moe":
        changes["first_k_dense_replace"] = 1
    elif family != "deepseek_v3":
        changes["layer_types"] = ["linear_attention" if "qwen" in family else "sliding_attention", "full_attention"]
    return tiny(family, **changes)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def error(result, expected):
    return float((result.detach().cpu().double() - expected.detach()).norm() / expected.detach().norm())


def assert_same_function(fused, definition, inputs, tolerance):
    """The results agree, and so do the gradients of all inputs."""
    on_gpu = [tensor.cuda().requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    result = fused(*on_gpu)
    expected = definition(*exact)
    upstream = random(*result.shape, dtype=result.dtype)
    results = result, *torch.autograd.grad(result, on_gpu, upstream.cuda())
    expectations = expected, *torch.autograd.grad(expected, exact, upstream.double())
    errors = [error(*pair) for pair in zip(results, expectations, strict=True)]
    assert all(each < tolerance for each in errors), errors


def alike_samples():
    responses = Ragged.of([[7, 8, 9], [7, 8, 9], [7, 8, 3, 4], [7, 5], [7, 8, 9]])
    return Batch(
        prompts=Ragged.of([[1, 2]] * 4 + [[1, 6]]),
        responses=responses,
        response_mask=responses.like(torch.ones(15, dtype=torch.bool)),
        advantages=responses.like(torch.randn(15, generator=torch.Generator().manual_seed(0))),
    )
