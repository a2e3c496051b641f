"""`megaflow plan`, and its figures beside real runs."""

import json
import shutil
from importlib.util import find_spec

import pytest

from megaflow.cli import main
from megaflow.config.recipe import recipe_names
from tests.planning.support import KEEPING, on_its_shape
from tests.support.runs import megatron, on_workers, tiny_overrides, tiny_run

GPU_RECIPES = [
    "grpo_0.5b",
    "grpo_30b_a3b",
    "grpo_32b",
    "grpo_32b_32k",
    "grpo_35b_a3b",
    "grpo_671b",
    "grpo_8b_lora",
    "ppo_70b",
    "ppo_8b",
]


@pytest.mark.quick
@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_a_gpu_recipe_fits_by_its_models_config_alone(plan, recipe):
    status, facts = plan(*on_its_shape(recipe))
    lacks_fla = recipe == "grpo_35b_a3b" and find_spec("fla") is None
    assert ["flash-linear-attention is missing" in note for note in facts["notes"]] == [True] * lacks_fla
    assert (status, facts["layouts"]) == (0, []) and facts["memory"]["card_bytes"] == 80 * 2**30
    assert ["weights" in line for line in facts["skipped"]] == [True, False]
    billions = {
        "grpo_0.5b": 0.49,
        "grpo_30b_a3b": 30.5,
        "grpo_32b": 32.8,
        "grpo_32b_32k": 32.8,
        "grpo_35b_a3b": 34.7,
        "grpo_671b": 671,
        "grpo_8b_lora": 8.2,
        "ppo_70b": 70.6,
        "ppo_8b": 8.2,
    }  # as published
    assert facts["roles"]["actor"]["parameters"] / 1e9 == pytest.approx(billions[recipe], rel=0.01)


@pytest.mark.quick
@pytest.mark.parametrize("recipe", sorted(set(recipe_names()) - set(GPU_RECIPES)))
def test_a_cpu_recipe_passes_with_its_data(plan, tiny, recipe):
    own = {
        "quickstart_agent": ["data.max_response_length=32"],  # its episodes would outgrow the tiny model's context
        "quickstart_distillation": [f"distillation.teacher_models.teacher_model.model_path={tiny()}"],
        "quickstart_judge": [f"judge.model_path={tiny()}"],
        "reasoning_gym": [f"model.path={tiny(max_position_embeddings=512)}"],
    }
    status, facts = plan(recipe, f"model.path={tiny()}", *own.get(recipe, ()))
    assert (status, facts["faults"]) == (0, [])
    assert ["needs the judge" in line for line in facts["skipped"]] == [True] * (recipe == "quickstart_judge")
    assert facts["data"]["rows"] == {"quickstart_agent": 64, "reasoning_gym": 512}.get(recipe, 112)


@pytest.mark.quick
def test_a_good_config_is_explained(plan, tiny, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "x" * n}], "reward_model": {"ground_truth": "7"}} for n in range(1, 12)
    ]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    keys = [
        f"data={{train_files:'{data}',val_files:null,max_prompt_length:12,filter_overlong_prompts:true}}",
        "actor={ppo_mini_batch_size:2,use_kl_loss:true}",
        megatron("actor", tp=2, pp=2),
        "trainer={nnodes:2,n_gpus_per_node:4}",
    ]
    status, text = plan("quickstart", f"model.path={tiny()}", *keys, as_json=False)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 0 and lines[0] == "flow=rl on GPUs" and "Estimated: activations" in text
    for expected in [
        "actor 8 on all TP 2 PP 2 DP 2 the model being trained",
        "6 1 2 pp 1 dp 1 tp 0 pp 1 dp 1 tp 0 replica 6 tp 0",
        "4 prompts x 8 = 32 responses; 2 updates of 16; 8 steps; an epoch is 2 steps and leaves out 2 of 10 rows",
        "10 training rows (1 dropped, 0 truncated), 0 for validation",
        "prompt lengths in tokens: min 3 p50 8 p90 12 p99 12 max 12",
        "| <s>x:",
        "reward rows.json, row 1 '7' score 1",
        "reward rows.json, row 1 'No idea.' score 0",
    ]:
        assert expected in lines


@pytest.mark.quick
def test_all_faults_come_at_once_and_train_finds_the_same(plan, tiny, tmp_path, capsys):
    mistakes = {
        "+actor.optim.beta=[0.9,0.9]": "did you mean actor.optim.betas",
        "rollout.top_p=2": "rollout.top_p=2 should be at most 1",
        "actor.ppo_mini_batch_size=3": "it can be 1, 2, 4",
        "actor.megatron.pipeline_model_parallel_size=3": "cannot divide the model's 4 layers",
        "algorithm.use_pf_ppo=true": "this variant of the algorithm",
        "reward.custom_reward_function.name=score": "no function 'score'",
        "rollout.engine_kwargs.sglang.page_sise=2": "not an argument of SGLang",
        "+actor.megatron.override_transformer_config.moe_router_dtyp=fp32": "did you mean moe_router_dtype",
        "+actor.megatron.override_transformer_config.hidden_dropout=0.1": "hidden_dropout cannot be set",
        "+actor.megatron.override_transformer_config.persist_layer_norm=yes": "of the type bool",
    }
    words = [*tiny_overrides(tiny(), tmp_path), *mistakes]
    status, facts = plan(*words, "data.max_prompt_length=5")
    assert (
        status == 2 and len(facts["faults"]) == len(mistakes) + 1 and "line 1: the prompt has 6" in facts["faults"][-1]
    )
    assert main(["train", *words]) == 2
    refusal = capsys.readouterr().err
    assert all(cause in refusal and cause in str(facts["faults"]) for cause in mistakes.values())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("recipe", "mistakes", "status"),
    [
        ("ppo_70b", [megatron("actor", tp=2), megatron("critic"), "rollout.tensor_model_parallel_size=1"], 2),
        ("grpo_30b_a3b", [megatron("actor", tp=3, pp=5)], 2),
        ("ppo_8b", [megatron("actor", tp=2), "actor.ppo_max_token_len_per_gpu=32768", KEEPING], 0),
    ],
)
def test_suggested_layouts_fit_when_pasted(plan, recipe, mistakes, status):
    outcome, facts = plan(*on_its_shape(recipe), *mistakes)
    assert outcome == status and facts["faults"] + facts["notes"] and len(facts["layouts"]) == 3
    for overrides in facts["layouts"][::2]:
        outcome, mended = plan(*on_its_shape(recipe), *mistakes, *overrides)
        assert (outcome, mended["notes"]) == (0, [])


@pytest.mark.quick
def test_the_plan_counts_host_memory_and_the_time_of_a_save(plan):
    layout = [megatron("actor", tp=4), megatron("critic", tp=4), megatron("ref", tp=4), "trainer.nnodes=1"]
    words = [*on_its_shape("ppo_8b"), *layout, "rollout.tensor_model_parallel_size=1"]
    facts = plan(*words)[1]
    actor, critic, reference = (facts["roles"][role]["parameters"] for role in ("actor", "critic", "ref"))
    host = facts["host_memory"]
    # At DP 2 the node has two copies of the weights, and one of the optimizer's state.
    assert host["offloaded_bytes"] == pytest.approx(16 * (actor + critic) + 4 * reference, rel=0.001)
    assert host["saving_bytes"] == facts["checkpoint_bytes"] == 14 * (actor + critic)
    text = plan(*words, as_json=False)[1]
    assert "The fullest node needs 590.8 GiB of host memory: 265.4 GiB offloaded, 205.5 GiB during a save" in text
    assert "Slurm's warning must allow a step and 206 s more" in text

    apart = plan(*words, "placement.pools={actor:4,critic:4,ref:4,rollout:4}", "trainer.nnodes=2")[1]
    assert apart["host_memory"]["offloaded_bytes"] == 0
    assert apart["host_memory"]["saving_bytes"] == 14 * actor


@pytest.mark.quick
def test_a_resting_engine_keeps_three_gib_and_its_graphs_logits(plan):
    def during_the_update(*words):
        own = "actor.ppo_max_token_len_per_gpu=8192", "rollout.replicas_per_gpu=1"
        facts = plan(*on_its_shape("grpo_0.5b"), *own, *words)[1]
        return next(phase for phase in facts["memory"]["phases"] if phase["phase"] == "update")["estimated_bytes"]

    alone = during_the_update("trainer.n_gpus_per_node=2", "placement.pools={actor:1,rollout:1}")
    for requests in 16, 256:
        logits = requests * 151936 * 4
        assert during_the_update(f"rollout.max_num_seqs={requests}") - alone == 3 * 2**30 + logits


@pytest.mark.quick
def test_few_tokens_a_rank_get_advice_that_helps(plan):
    words = [*on_its_shape("grpo_30b_a3b"), megatron("actor", tp=4, pp=2, ep=8), "actor.ppo_max_token_len_per_gpu=8192"]
    pace = plan(*words)[1]["pace"]["actor"]
    assert pace["is_host_bound"] and pace["gpu_s"] == pytest.approx(0.034, rel=0.1)
    assert "The actor's GPUs will wait for the host" in plan(*words, as_json=False)[1]
    status, mended = plan(*words, *pace["faster_layout"])
    assert (status, mended["notes"], mended["pace"]["actor"]["is_host_bound"]) == (0, [], False)


@pytest.mark.quick
def test_the_fastest_layout_that_fits_is_not_bound_by_the_host(plan):
    words = [*on_its_shape("grpo_30b_a3b"), megatron("actor", tp=3), "actor.ppo_max_token_len_per_gpu=8192"]
    best = plan(*words)[1]["layouts"][1]  # the first is the smallest change
    assert not plan(*words, *best)[1]["pace"]["actor"]["is_host_bound"]


@pytest.mark.quick
def test_where_nothing_fits_it_says_so(plan):
    status, text = plan(
        *on_its_shape("ppo_70b"), "trainer.nnodes=1", megatron("actor", tp=8), megatron("critic", tp=8), as_json=False
    )
    assert status == 2 and "No layout on these devices fits" in text and "GiB before any activations" in text


@pytest.mark.quick
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return extra_info['level']", "KeyError: 'level'"),
        ("return None", "returned None"),
        ("while True: pass", "no answer in"),
    ],
)
def test_a_reward_that_fails_on_every_trial_is_a_fault(plan, tiny, tmp_path, body, cause):
    words = [*tiny_overrides(tiny(), tmp_path), "reward.timeout_s=0.3"]
    (tmp_path / "reward.py").write_text(f"print('loaded')\ndef compute_score(extra_info, **row):\n    {body}\n")
    status, facts = plan(*words)
    assert status == 2 and "train.jsonl, line 1" in facts["faults"][0] and cause in facts["faults"][0]


@pytest.mark.quick
def test_without_a_tokenizer_a_missing_file_is_still_found(plan, tiny, tmp_path):
    shutil.copy(tiny() / "config.json", tmp_path)
    status, facts = plan("quickstart", f"model.path={tmp_path}", "data.val_files=absent.parquet")
    assert (
        status == 2 and "no file matches absent.parquet" in facts["faults"][0] and "no tokenizer" in facts["skipped"][1]
    )


def measure(worker):
    engine = worker.engine
    parameters = [parameter for chunk in engine.chunks for parameter in chunk.parameters()]
    shards = [shard for *_, here in engine.optimizer.shards() for shard in here.values()] if engine.optimizer else []
    return dict(
        parameters=sum(parameter.nbytes for parameter in parameters),
        gradients=sum(parameter.main_grad.nbytes for parameter in parameters if engine.optimizer),
        optimizer=sum(tensor.nbytes for shard in shards for tensor in shard.state.values()),
        option=engine.transformer.moe_router_dtype,
    )


def count_sent_bytes(worker):
    link, worker.sent = worker.sender._link, []
    post = link.post
    link.post = lambda sends, receives: worker.sent.extend(flat.nbytes for _, flat in sends) or post(sends, receives)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", [megatron("actor", tp=2, pp=2), "rollout.tensor_model_parallel_size=4"]),
        pytest.param(
            "qwen3_moe",
            ["placement.pools={actor:4,rollout:1}", megatron("actor", ep=2), "model.dtype=bf16"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "qwen2",
            [
                "trainer.n_gpus_per_node=2",
                megatron("critic", tp=2),
                "algorithm={adv_estimator:gae,use_kl_in_reward:true}",
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_planned_bytes_equal_a_real_runs(plan, shells, tiny, tmp_path, family, layout):
    layout = [*layout, "+actor.megatron.override_transformer_config.moe_router_dtype=fp64"]
    facts = plan(*tiny_overrides(tiny(family), tmp_path), *layout, "trainer.device=cpu")[1]
    with tiny_run(shells, tiny(family), tmp_path, *layout, "trainer={total_training_steps:1,save_freq:1}") as run:
        on_workers(run.actor, count_sent_bytes)
        run.setup.flow(run)
        measured = {role.name: on_workers(role, measure) for role in run.roles if role is not run.rollout}
        sent = sum(on_workers(run.actor, lambda worker: sum(worker.sent)))

    assert sent == facts["sync"]["bytes_sent"] and measured["actor"][0]["option"] == "fp64"
    for role, ranks in measured.items():
        for stage, planned in enumerate(facts["roles"][role]["bytes_by_stage"]):
            places = [place["roles"][role]["pp"] == stage for place in facts["devices"] if role in place["roles"]]
            own = [rank for rank, is_here in zip(ranks, places, strict=True) if is_here]
            assert {(rank["parameters"], rank["gradients"]) for rank in own} == {
                (planned["parameters"], planned["gradients"])
            }
            assert sum(rank["optimizer"] for rank in own) == planned["optimizer"] * len(own)
    stored = sum(path.stat().st_size for path in (tmp_path / "run/global_step_1").rglob("*.distcp"))
    assert facts["checkpoint_bytes"] < stored < facts["checkpoint_bytes"] + 2**21  # each shard has a header
