"""Routes on their way from a response to a batch, and what is refused before a run starts."""

import asyncio
import base64

import numpy as np
import pytest
import torch

from megaflow.agents.recorder import EpisodeLimits, Recorder
from megaflow.batch import ROUTES
from megaflow.checkpoint.carried import load_carried, save_carried
from megaflow.config.load import load_config, read_settings
from megaflow.engines.sglang.routes import read_routes
from megaflow.errors import UserError
from megaflow.models.hub import Model
from megaflow.sampling.messages import Response, Sampling
from tests.replay.support import R2, R3, rows_with_routes
from tests.support.runs import tiny_setup

pytestmark = pytest.mark.quick

SGLANG = "rollout.engine_kwargs.sglang"
OVERRIDE = "actor.megatron.override_transformer_config"


def test_a_checkpoint_keeps_routes(tmp_path):
    batch = rows_with_routes([255] * 9, range(9))
    save_carried(tmp_path, batch)
    assert load_carried(tmp_path)[ROUTES].tolist() == batch[ROUTES].tolist()


def test_a_token_of_an_episode_has_the_experts_of_the_first_call_that_computed_it():
    calls = []

    async def generate(request):
        calls.append(request)
        routes = np.full((len(request.prompt) + 1 - request.known_routes, 1, 1), len(calls), np.uint8)
        return Response(np.array([5, 6], np.int32), np.zeros(2, np.float32), False, 0, 0, routes=routes)

    async def play(episode):
        for prompt in [1, 2], [1, 2, 5, 6, 3], [1, 2, 5, 6, 4, 4], [1, 9]:
            await episode.sample(prompt)

    episode = Recorder(generate, Sampling(100), 0, EpisodeLimits(100))
    asyncio.run(play(episode))
    assert [row.routes.flatten().tolist() for row in episode.rows()] == [
        [1, 1, 1, 2, 2, 2],
        [1, 1, 1, 3, 3, 3, 3],
        [4, 4, 4],
    ]


@pytest.mark.parametrize("ids", [None, [0, 1] * 4, [0, 0] * 8, [0, 4] * 8, [-1, 1] * 8])
def test_routes_that_cannot_be_a_responses_are_refused(tiny, ids):
    def facts(ids):
        return {"routed_experts": ids and base64.b64encode(np.array(ids, np.int32).tobytes()).decode()}

    spec = Model.find(str(tiny("qwen3_moe"))).spec
    assert torch.from_numpy(read_routes(facts([3, 1] * 8), spec, 2)).tolist() == [[[1, 3]] * 4] * 2
    with pytest.raises(RuntimeError, match="routing replay needs"):
        read_routes(facts(ids), spec, 2)


def test_verls_spellings_choose_the_mode(tiny, tmp_path):
    newer = "actor_rollout_ref.actor.megatron.router_replay.mode"
    older = "actor_rollout_ref.actor.router_replay.mode"
    assert load_config(None, [f"{older}=R2"]).actor.router_replay.mode == "R2"
    assert load_config(None, [f"{older}=disabled", f"{newer}=R2"]).actor.router_replay.mode == "R2"
    assert "one key here" in read_settings(None, [f"{newer}=R2", f"{older}=disabled"]).faults[0]
    for more in [], ["actor_rollout_ref.rollout.enable_rollout_routing_replay=True"]:
        setup = tiny_setup(tiny("qwen3_moe"), tmp_path, f"{newer}=R3", *more)
        assert setup.engine.config.enable_rollout_routing_replay


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("rollout.enable_rollout_routing_replay=true", "under R3, and only then"),
        (f"{R2} rollout.enable_rollout_routing_replay=true", "under R3, and only then"),
        (f"{R3} rollout.enable_rollout_routing_replay=false", "under R3, and only then"),
        (f"{R3} flow=sft", "samples nothing"),
        (f"{R2} flow=rest", "which flow=rest does not have"),
        (f"{R2} algorithm.max_staleness=1", "the sampler is the old policy"),
        (f"{R2} algorithm.rollout_correction.bypass_mode=true", "the sampler is the old policy"),
        (f"{R2} {OVERRIDE}.mlp_chunks_for_training=2", "only part of a pack"),
        (f"{R3} rollout.enable_chunked_prefill=false", "sizes its buffer of routes"),
        (f"{R3} {SGLANG}.enable_hierarchical_cache=true", "leaves the device"),
        (f"{R3} {SGLANG}.enable_eplb=true", "other numbers"),
        ("ref.megatron.router_replay.mode=R3", "routing replay for other roles"),
        (f"{OVERRIDE}.moe_aux_loss_coeff=0.01", "depend on the layout"),
        (f"{OVERRIDE}.moe_z_loss_coeff=0.001", "depend on the layout"),
        ("actor.megatron.transformer_kwargs.moe_aux_loss_coeff=0.01", "not over the whole mini-batch"),
        ("actor.megatron.transformer_kwargs.moe_z_loss_coeff=0.001", "not over the whole mini-batch"),
        ("actor.megatron.transformer_kwargs.moe_router_load_balancing_type=aux_loss", "not over the whole mini-batch"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(tiny, tmp_path, keys, reason):
    with pytest.raises(UserError, match=reason):
        tiny_setup(tiny("qwen3_moe"), tmp_path, *keys.split())


@pytest.mark.parametrize("mode", [R2, R3])
def test_a_dense_model_is_refused(tiny, tmp_path, mode):
    with pytest.raises(UserError, match="dense model"):
        tiny_setup(tiny(), tmp_path, mode)
