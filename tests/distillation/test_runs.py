"""Whole runs with teachers, against the same losses on whole logits in transformers."""

import json

import pytest
import torch

from tests.agents.support import HERMES, write
from tests.asynchrony.support import GAP, trained_batches
from tests.distillation.support import TEACHER, divergences
from tests.support import oracle
from tests.support.chat import save_chat_model
from tests.support.models import save_tiny_model
from tests.support.runs import megatron, read_metrics, recipe_setup, tiny_run, train, train_recipe

LOSS = "distillation/loss"
NO_REWARD = ["reward.custom_reward_function.path=null", "distillation.distillation_loss.use_task_rewards=false"]


def taught_by(teacher, mode, *more):
    path = f"distillation.teacher_models.teacher_model.model_path={teacher}"
    return ["distillation.enabled=true", path, f"distillation.distillation_loss.loss_mode={mode}", *more]


def first_step(shells, model, folder, *keys):
    """The metrics of a run's first step, and the rows that it trained on."""
    with tiny_run(shells, model, folder, "trainer.total_training_steps=1", *keys) as run:
        batches = trained_batches(run)
        run.setup.flow(run)
    return read_metrics(folder / "run")[0], batches[1]


def dense(student, teachers, batch, mode, temperatures=(1, 1)):
    """Each trained token's divergence from its row's teacher, and its log-prob."""
    rows = list(zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True))
    by_row = [divergences(student, its, *row, mode, temperatures) for its, row in zip(teachers, rows, strict=True)]
    log_probs = [oracle.score(student, *row, temperatures[0])[0] for row in rows]
    mask = batch["response_mask"].values
    return torch.cat(by_row)[mask], torch.cat(log_probs)[mask]


def gradient_norm(model, loss):
    loss.backward()
    return float(torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]))


@pytest.mark.slow
def test_two_teachers_of_other_widths_and_layouts_teach_their_own_rows_with_no_reward(shells, tiny, tmp_path):
    folders = dict(even=tiny(**TEACHER), odd=tiny("mistral"))
    rows = [dict(prompt=f"{n}+{n}=", facts=dict(kind=list(folders)[n % 2])) for n in range(4)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = [f"distillation.teacher_models.{name}={{model_path:'{path}',key:{name}}}" for name, path in folders.items()]
    keys += ["distillation={enabled:true,teacher_key:facts.kind,teacher_temperature:1.3}", "rollout.temperature=0.7"]
    keys += ["distillation.distillation_loss.loss_mode=reverse_kl_exact", *NO_REWARD, "rollout.n=1"]
    keys += [megatron("distillation.teacher_models.even", pp=2), "placement.pools={actor:1,even:2}"]
    metrics, batch = first_step(shells, tiny(), tmp_path, f"data.train_files={tmp_path / 'rows.jsonl'}", *keys)

    student = oracle.load(tiny())
    teachers = [oracle.load(folders[row["facts"]["kind"]]) for row in batch["columns"]]
    loss = dense(student, teachers, batch, "reverse_kl_exact", (0.7, 1.3))[0].mean()
    assert metrics[LOSS] == pytest.approx(loss.item(), abs=1e-5) and metrics[GAP] < 1e-4
    assert metrics["actor/grad_norm"] == pytest.approx(gradient_norm(student, loss), rel=1e-4)


@pytest.mark.parametrize("mode", ["k1", pytest.param("k3", marks=pytest.mark.slow)])
def test_an_estimate_joins_the_tasks_reward_as_an_advantage_or_as_a_loss(shells, tiny, tmp_path, mode):
    options = f"use_policy_gradient:{mode == 'k1'},distillation_loss_coef:0.5,loss_max_clamp:1.0"
    keys = taught_by(tiny(**TEACHER), mode, f"distillation.distillation_loss={{{options}}}", "rollout.temperature=0.8")
    metrics, batch = first_step(shells, tiny(), tmp_path, *keys)

    student = oracle.load(tiny())
    estimates, log_probs = dense(student, [oracle.load(tiny(**TEACHER))] * len(batch), batch, mode, (0.8, 0.8))
    assert estimates.max() > 1
    estimates = estimates.clamp(-1, 1)
    term = estimates.detach() * log_probs if mode == "k1" else estimates
    loss = (0.5 * term - batch["advantages"].values * log_probs).mean()
    assert metrics[LOSS] == pytest.approx(estimates.mean().item(), abs=1e-5)
    assert metrics["actor/grad_norm"] == pytest.approx(gradient_norm(student, loss), rel=1e-4)


def test_a_lora_students_own_base_as_the_teacher_gives_zero_at_any_temperature(shells, tiny, tmp_path):
    keys = taught_by(tiny(), "forward_kl_exact", "model.lora.rank=4", "rollout.temperature=0.6", "actor.optim.lr=1e-2")
    first, second = train(shells, tiny(), tmp_path, *keys, "trainer.total_training_steps=2")
    assert abs(first[LOSS]) < 1e-6 and second[LOSS] > 1e-3  # the task's reward has moved the student


@pytest.mark.parametrize("mode", ["forward_kl_topk", pytest.param("forward_kl_exact", marks=pytest.mark.slow)])
def test_fixed_conversations_are_distilled_and_validated(shells, tiny, tmp_path, mode):
    keys = taught_by(tiny(**TEACHER), mode, NO_REWARD[1], "distillation.distillation_loss.topk=5")
    keys += ["trainer.total_training_steps=4", "actor.optim.lr=1e-2", "data.shuffle=false"]
    before, first, *_, last = train_recipe(shells, "sft", tiny(), tmp_path, *keys)
    assert last[f"val/{LOSS}"] < 0.9 * before[f"val/{LOSS}"]

    inputs = recipe_setup("sft", tiny(), tmp_path, *keys).inputs
    student, teacher = oracle.load(tiny()), oracle.load(tiny(**TEACHER))
    held_out = dense(student, [teacher] * 32, inputs.validation.batch(range(32)), mode)[0].mean()
    assert before[f"val/{LOSS}"] == pytest.approx(held_out.item(), abs=1e-5)
    loss = dense(student, [teacher] * 8, inputs.train.batch(range(8)), mode)[0].mean()
    assert first["train/loss"] == first[LOSS] == pytest.approx(loss.item(), abs=1e-5)
    assert first["train/grad_norm"] == pytest.approx(gradient_norm(student, loss), rel=1e-4)


AGENT = """
    async def solve(task, model):
        first = await model.chat(task.messages, max_tokens=6)
        await model.chat([*task.messages, first.message, dict(role="user", content="More")], max_tokens=6)
"""


@pytest.mark.parametrize("staleness", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_agent_without_a_score_is_taught_on_its_own_tokens(shells, tmp_path, staleness):
    model = save_chat_model(tmp_path / "student", HERMES, has_weights=True)
    config = json.loads((model / "config.json").read_text())
    teacher = save_tiny_model(
        tmp_path / "teacher", **TEACHER | dict(vocab_size=config["vocab_size"], max_position_embeddings=512)
    )
    for path in teacher.glob("tokenizer*"):
        path.unlink()
    keys = taught_by(teacher, "reverse_kl_exact", *NO_REWARD, f"algorithm.max_staleness={staleness}")
    keys += [f"rollout.agent.function={write(tmp_path / 'agent.py', AGENT)}:solve", "rollout.n=1"]
    keys += ["data.max_response_length=80", "actor.ppo_max_token_len_per_gpu=256"]
    metrics, batch = first_step(shells, model, tmp_path, *keys)
    assert not batch["response_mask"].values.all()
    loss = dense(oracle.load(model), [oracle.load(teacher)] * len(batch), batch, "reverse_kl_exact")[0].mean()
    assert metrics[LOSS] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.slow
def test_safe_rlhf_takes_a_teacher_beside_its_supervised_examples(shells, tiny, tmp_path):
    keys = taught_by(tiny(**TEACHER), "reverse_kl_exact", "trainer.total_training_steps=1", "data.val_files=null")
    keys += ["algorithm.safe_rlhf={ptx_coeff:0.5,ptx_files:${recipes:}/data/addition/styles_train.jsonl}"]
    (row,) = train_recipe(shells, "safe_rlhf", tiny(), tmp_path, *keys, "model.lora.rank=2")
    assert row[LOSS] > 0.1 and row["actor/ptx_loss"] > 0


@pytest.mark.slow
def test_rest_keeps_each_rows_teacher(shells, tiny, tmp_path):
    keys = [
        f"distillation.teacher_models.{name}={{model_path:'{tiny('qwen2')}',key:{name}}}" for name in ("toy", "other")
    ]
    keys += ["flow=rest", "distillation.enabled=true", "trainer.total_training_steps=1"]
    assert train(shells, tiny(), tmp_path, *keys)[0][LOSS] > 0
