"""The engine's other promises: precision, memory, the value head, offloading and export."""

import json
import math
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.losses import value_loss
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.roles import CriticConfig
from megaflow.engines.megatron.engine import Engine
from megaflow.engines.megatron.parameters import parse_name
from megaflow.models.hub import Model
from megaflow.packing.balance import PackLimits
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.training.harness import (
    OPTIM,
    THREE_BATCHES,
    Case,
    assert_equals_oracle,
    assert_tensors_match,
    held,
    loss_for,
    own_rows,
    ragged_batch,
    three_oracle_steps,
    train_engine,
    train_oracle,
    whole_gradients,
)


@pytest.mark.parametrize(
    "case", [Case(), Case(dp=2), Case(dp=2, megatron=dict(use_distributed_optimizer=False)), Case(tp=2, pp=2)], ids=str
)
def test_a_bfloat16_step_at_rate_zero_keeps_the_loaded_weights(tiny, case):
    ranks = train_engine(tiny(), replace(case, dtype=torch.bfloat16), THREE_BATCHES[:1], replace(OPTIM, lr=0.0))
    rounded = oracle.as_saved(oracle.load(tiny()), lambda parameter: parameter.bfloat16().float())
    assert_tensors_match([rank["parameters"] for rank in ranks], rounded, tolerance=0)
    assert ranks[0]["norms"] == pytest.approx(three_oracle_steps(tiny())["norms"][:1], rel=0.05)


def test_bfloat16_keeps_small_updates_in_master_weights(tiny):
    """No single step at this rate can move a norm's weight in bf16."""
    batches, name = THREE_BATCHES[:1] * 12, "model.norm.weight"
    loaded = oracle.load(tiny()).model.norm.weight.detach()
    should_move = (train_oracle(tiny(), batches)["parameters"][name] - loaded).abs() > 2**-7
    [rank] = train_engine(tiny(), Case(dtype=torch.bfloat16), batches)
    trained = next(piece[3][:, 0] for piece in rank["parameters"] if piece[0] == name)
    assert should_move.any() and (trained != loaded.bfloat16())[should_move].all()


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and 32000 in result.shape:
            self.largest = max(self.largest, result.numel())
        return result


def _largest_vocabulary_tensor(model, batch):
    engine = Engine(model, Case().config, torch.float32, OPTIM)
    with Allocations() as allocations:
        engine.backward(batch, loss_for(batch), PackLimits(4096), temperature=0.7)
    return allocations.largest, whole_gradients(engine)


def test_only_trained_positions_reach_the_vocabulary(tiny):
    folder = tiny(vocab_size=32000, max_position_embeddings=4096, num_hidden_layers=1)
    batch = ragged_batch(0, [(2048, (64,))])
    [(largest, gradients)] = run_ranks(1, _largest_vocabulary_tensor, Model.find(str(folder)), batch)
    assert 32000 < largest <= 64 * 32000
    assert_tensors_match([gradients], train_oracle(folder, [batch])["gradients"], 1e-5)


def _count_work(model, cases):
    def attention(query, key, *args, **kwargs):
        return math.prod(query[:3]) * key[2]

    engine, counts = Engine(model, Case().config, torch.bfloat16, OPTIM), []
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    for batch, share in cases:
        with FlopCounterMode(display=False, custom_mapping={kernel: attention}) as counter:
            engine.backward(batch, loss_for(batch), PackLimits(16384, share_prompts=share))
        work = counter.get_flop_counts()["Global"]
        counts.append((work[kernel], work[torch.ops.aten.mm]))
    return counts


def starting_with(token, batch):
    """Return the batch with this first token in each prompt, so that it shares no prefix with its other copies."""
    prompts = Ragged.of([[token, *prompt[1:]] for prompt in batch["prompts"].tolist()])
    return Batch(prompts=prompts, **{name: batch[name] for name in ("responses", "response_mask", "advantages")})


def test_work_follows_the_real_tokens(tiny):
    group = ragged_batch(0, [(100, (2,) * 8)])
    groups = Batch.concatenate([starting_with(token, group) for token in range(16)])
    cases = [(group, True), (groups, True), (group, False)]
    one, many, unshared = run_ranks(1, _count_work, Model.find(str(tiny())), cases)[0]
    assert many[0] == 16 * one[0], "attention should be linear in the pack"
    assert unshared[0] > 7 * one[0] and unshared[1] > 7 * one[1], "a shared prompt should be computed once"


def _with_and_without_gradients(model, batch):
    engine = Engine(model, Case().config, torch.float32, OPTIM)
    limits = Case(max_tokens=512).limits
    seen = []

    def loss(rows):
        seen.append(rows["log_probs"].values.detach())
        return loss_for(batch)(rows)

    engine.backward(batch, loss, limits)
    return engine.infer(batch, limits)["log_probs"].values, *seen


def test_experts_give_the_same_bits_with_and_without_gradients(tiny):
    """A recomputed layer relies on it: its first pass has no gradients."""
    folder = tiny("qwen3_moe", num_experts=16, num_experts_per_tok=8)
    [(without, with_gradients)] = run_ranks(1, _with_and_without_gradients, Model.find(str(folder)), ragged_batch(0))
    assert without.any() and torch.equal(without.sort().values, with_gradients.sort().values)


def _critic(model, case, batch):
    engine = Engine(model, case.config, torch.float32, OPTIM)
    rows = own_rows(engine, batch)
    outputs = [engine.infer(batch.select(rows), case.limits, temperature) for temperature in (0.5, 1.0)]
    loss = partial(value_loss, config=CriticConfig(cliprange_value=99), aggregate=Aggregation.over(batch["values"]))
    engine.backward(batch.select(rows), loss, case.limits)
    return rows, outputs, whole_gradients(engine), engine.optimizer.step(1e-3)


@pytest.mark.parametrize(
    "case",
    [
        Case(),
        pytest.param(Case(tp=2, pp=2, dp=2), marks=pytest.mark.slow),
        Case(tp=2, share=False, megatron=dict(sequence_parallel=False)),
    ],
    ids=str,
)
def test_values_and_their_gradients_equal_transformers(tiny, tmp_path, case):
    """Each value comes from the position before its token, whatever the temperature and the other rows."""
    folder = shutil.copytree(tiny(), tmp_path / "critic")
    critic = oracle.Critic(folder)
    critic.score.weight.data = torch.linspace(-0.25, 0.25, 32)[None]  # on the scale of the other weights
    save_file(oracle.as_saved(critic), folder / "model.safetensors")
    batch = ragged_batch(0, [(3, (2,)), (5, (2, 9, 4, 7))])
    mask = batch["response_mask"]
    batch = batch.join(returns=batch["advantages"], values=mask.like(mask.values.float()))
    values = torch.cat(
        [critic(*row) for row in zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)]
    )
    ((values - batch["returns"].values)[mask.values].square().mean() / 2).backward()
    expected = batch.join(wanted=mask.like(values.detach() * mask.values))

    ranks = run_ranks(case.world, _critic, Model.find(str(folder), "value"), case, batch)
    for rows, (cool, warm), _, norm in ranks[-case.tp * case.dp :]:
        torch.testing.assert_close(
            warm["predictions"].values, expected.select(rows)["wanted"].values, rtol=0, atol=1e-5
        )
        assert torch.equal(cool["predictions"].values, warm["predictions"].values)
        assert norm == pytest.approx(float(torch.nn.utils.get_total_norm([p.grad for p in critic.parameters()])), 1e-5)
    assert_tensors_match([rank[2] for rank in ranks], oracle.as_saved(critic, lambda parameter: parameter.grad), 1e-5)


def _resident_bytes(model, case, target):
    engine, seen = Engine(model, case.config, case.dtype, OPTIM), []
    optimizer = engine.optimizer

    def resident():
        groups = list(engine.chunks[0].parameters()), optimizer.gradient_buffers(), optimizer.state_tensors()
        return [sum(tensor.untyped_storage().nbytes() for tensor in tensors) > 0 for tensors in groups]

    for step, batch in enumerate(THREE_BATCHES):
        if step == 1:
            engine.begin_save(target)
            engine.writer.finish()
        if step == 2:
            dist.barrier()
            engine.model = replace(model, checkpoint=target)
            engine.resume_optimizer()
        engine.train(batch.select(own_rows(engine, batch)), loss_for(batch), case.limits, 1e-3)
        for weights, state in (True, False), (False, False), (True, False), (True, True):
            engine.reside(weights, state)
            seen.append(resident())
    return seen, held(engine.slices)


@pytest.mark.parametrize("dp", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_offloading_frees_everything_each_time_and_changes_nothing(tiny, tmp_path, dp):
    """Before and after a save, and after loading the optimizer again."""
    model, plain = Model.find(str(tiny())), Case(dp=dp, dtype=torch.bfloat16)
    offloaded = replace(plain, megatron=dict(param_offload=True, grad_offload=True, optimizer_offload=True))
    (seen, trained), (kept, expected) = (
        run_ranks(dp, _resident_bytes, model, case, tmp_path / str(case))[0] for case in (offloaded, plain)
    )
    assert seen == [[True, False, False], [False] * 3, [True, False, False], [True] * 3] * 3
    assert kept == [[True] * 3] * 12
    assert all(torch.equal(one[3], other[3]) for one, other in zip(trained, expected, strict=True))


def test_a_gradient_that_is_not_finite_changes_nothing(tiny):
    poisoned = THREE_BATCHES[1]
    poisoned = poisoned.join(advantages=poisoned["advantages"].like(poisoned["advantages"].values * math.inf))
    ranks = train_engine(tiny(), Case(dp=2, pp=2), [THREE_BATCHES[0], poisoned, *THREE_BATCHES[1:]])
    assert all(not math.isfinite(rank["norms"].pop(1)) for rank in ranks)
    assert_equals_oracle(ranks, three_oracle_steps(tiny()))


def test_the_old_spelling_of_rope_theta_means_the_same(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_equals_oracle(train_engine(folder, Case(), THREE_BATCHES), three_oracle_steps(tiny("qwen2")))


def _export(model, case, target, bucket):
    from megaflow.cluster.shell import Place
    from megaflow.trainer import worker as trainer_worker
    from megaflow.weights import export

    trainer_worker._EXPORT_BUCKET_BYTES = export.SHARD_BYTES = bucket
    worker = trainer_worker.TrainerWorker(Place(dist.get_rank(), 0, 0, 1, "cpu", "127.0.0.1", 1))
    worker.engine = Engine(model, case.config, torch.float32)
    worker.export(target)


@pytest.mark.parametrize("bucket", [50_000, pytest.param(1 << 30, marks=pytest.mark.slow)], ids=["sharded", "single"])
@pytest.mark.parametrize("case", [Case(pp=4), Case("qwen2", tp=2, pp=2), Case("mixtral", tp=2, ep=2)], ids=str)
def test_export_gives_back_the_same_model(tiny, tmp_path, case, bucket):
    source, target = tiny(case.family), tmp_path / "exported"
    run_ranks(case.world, _export, Model.find(str(source)), case, target, bucket)
    files = list(target.glob("*.safetensors"))
    assert (len(files) > 1) == (bucket == 50_000)
    exported = {name: tensor for file in files for name, tensor in load_file(file).items()}
    torch.testing.assert_close(exported, load_file(source / "model.safetensors"), rtol=0, atol=0)  # 101 rows, tied once

    tokens = torch.arange(20)[None]
    assert torch.equal(oracle.load(target)(tokens).logits, oracle.load(source)(tokens).logits)
    config = json.loads((target / "config.json").read_text())
    assert (
        config["rope_theta"]
        == config["rope_parameters"]["rope_theta"]
        == oracle.load(source).config.rope_parameters["rope_theta"]
    )
    assert (target / "chat_template.jinja").exists() and Model.find(str(target)).spec == Model.find(str(source)).spec
    assert files[0].stat().st_mode == (target / "config.json").stat().st_mode


@pytest.mark.parametrize(
    ("name", "local"),
    [
        ("decoder.layers.3.self_attention.linear_qkv.layer_norm_weight", "decoder.layers.3.input_layernorm.weight"),
        ("decoder.layers.3.mlp.linear_fc1.layer_norm_weight", "decoder.layers.3.pre_mlp_layernorm.weight"),
        (
            "decoder.layers.3.mlp.experts.linear_fc2.weight12",
            "decoder.layers.3.mlp.experts.local_experts.12.linear_fc2.weight",
        ),
    ],
)
def test_transformer_engines_names_use_the_same_weight_map(name, local):
    assert parse_name(name) == parse_name(local)
