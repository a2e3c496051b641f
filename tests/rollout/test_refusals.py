"""SGLang's arguments that `plan` refuses, and where DP attention sends a request."""

import numpy as np
import pytest

from megaflow.config.schema.rollout import RolloutConfig
from megaflow.engines.sglang.dp_attention import Dealer
from megaflow.preflight.sglang_arguments import engine_faults
from megaflow.sampling.messages import Request, Sampling
from tests.support.runs import tiny_overrides

pytestmark = pytest.mark.quick
SGLANG = "rollout.engine_kwargs.sglang"
R3_WITH_DP = "actor.router_replay.mode=R3 rollout.data_parallel_size=2 trainer.n_gpus_per_node=2"


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (f"{SGLANG}.quantization=fp8", "writes only plain weights"),
        (f"{SGLANG}.kv_cache_dtype=fp8_e4m3", "another policy"),
        (f"{SGLANG}.speculative_accept_threshold_single=0.5", "drafted tokens"),
        (f"{SGLANG}.speculative_accept_threshold_acc=0", "drafted tokens"),
        (f"{SGLANG}.speculative_algorithm=EAGLE", "no draft model gets weights"),
        (f"{SGLANG}.enable_watermark=true", "favours some tokens"),
        (f"{SGLANG}.hicache_storage_backend=file", "old weights' keys"),
        (f"{R3_WITH_DP} {SGLANG}.disable_prefill_cuda_graph=false", "another group's routes"),
        (f"{R3_WITH_DP} {SGLANG}.cuda_graph_backend_prefill=full", "another group's routes"),
        (f"{R3_WITH_DP} {SGLANG}.cuda_graph_config={{prefill:{{backend:breakable}}}}", "another group's routes"),
    ],
)
def test_plan_refuses(plan, tiny, tmp_path, keys, reason):
    status, text = plan(*tiny_overrides(tiny("qwen3_moe"), tmp_path), *keys.split(), as_json=False)
    assert status == 2 and reason in " ".join(text.split()), text


def faults(trains, **arguments):
    return list(engine_faults(RolloutConfig(engine_kwargs={"sglang": arguments}), trains))


def test_where_nothing_is_trained_precision_is_the_users_choice_and_biased_sampling_is_not():
    assert not faults(False, quantization="fp8", kv_cache_dtype="fp8_e4m3")
    assert faults(False, speculative_accept_threshold_single=0.5)


def test_arguments_that_leave_the_samples_alone_pass():
    assert not faults(True, kv_cache_dtype="auto", quantization=None, enable_watermark=False, mamba_ssm_dtype="float32")
    assert not faults(True, page_size=16, attention_backend="triton", disable_cuda_graph=True, schedule_policy="lpm")


def test_an_episode_stays_with_its_dp_group_and_a_prompts_episodes_begin_in_one():
    dealer = Dealer(4)

    def group_of(tokens, episode=None):
        return dealer.group_of(Request(np.array(tokens, np.int32), Sampling(4), 0, episode=episode))

    first_turns = [group_of([episode // 2, 7], episode) for episode in range(8)]
    assert first_turns == [0, 0, 1, 1, 2, 2, 3, 3]
    assert [group_of([episode // 2, 7, 9, episode], episode) for episode in range(8)] == first_turns
    assert [group_of([5, 5], episode) for episode in range(8)] == first_turns  # a history that was rewritten
    assert [group_of([prompt]) for prompt in (1, 2, 1)] == [0, 1, 0]
