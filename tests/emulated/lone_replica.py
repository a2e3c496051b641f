"""Usage: python lone_replica.py MODEL KEYS [FAULT]

Starts one replica on the model's files, with SGLang's default graphs and without Ray. It checks the replica's paths
against transformers, releases its memory, brings it back, and checks again. KEYS are the rollout's, as JSON. FAULT
names a function here, which undoes one of megaflow's precautions in every process.
"""

import json
import os
import sys

import torch

from megaflow.batch import Ragged
from megaflow.cluster.shell import Place
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.engines.sglang import cuda
from megaflow.engines.sglang import draw as kernels
from megaflow.engines.sglang.models import adapters
from megaflow.inference.path_check import check_paths
from megaflow.inference.worker import RolloutWorker
from megaflow.models.hub import Model
from megaflow.sampling.settings import EngineSettings


def unmap_at_once():
    cuda.wait_before_unmapping = lambda: None


def scale_outside_the_graph():
    def adapt(model, config):
        model.model.embed_tokens = adapters._divided_embedding(config)

    def forward(model, input_ids, positions, forward_batch):
        embedded = model.model.embed_tokens(input_ids)
        hidden = model.model(input_ids, positions, forward_batch, embedded * embedded.shape[-1] ** 0.5)
        return model.logits_processor(input_ids, hidden, model.lm_head, forward_batch)

    adapters.Gemma3.adapt = adapt
    adapters.Gemma3.forward = torch.no_grad()(forward)


def keep_prefill_graphs():
    from megaflow.engines.sglang import replica  # only after the others, since it prepares and imports SGLang

    arguments = replica.server_arguments
    replica.server_arguments = lambda settings: arguments(settings) | {"disable_prefill_cuda_graph": False}


def draw_with_one_seed():
    draw = kernels.draw
    kernels.draw = lambda logits, temperatures, seeds, positions: draw(logits, temperatures, seeds * 0, positions)


def overwrite_the_input():
    def build(model, *arguments, build=adapters.AnyFamily.__init__, **options):
        build(model, *arguments, **options)
        model.model.layers[-1].mlp.experts.moe_runner_config.inplace = True

    adapters.AnyFamily.__init__ = build


def by_transformers(folder, rows):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    responses = rows["responses"].padded().long()
    with torch.no_grad():
        logits = model(torch.cat([rows["prompts"].padded(), responses], 1)).logits[:, -responses.shape[1] - 1 : -1]
    return Ragged.of(logits.log_softmax(-1).gather(2, responses[..., None])[..., 0].tolist(), torch.float32)


def main(folder, keys):
    os.dup2(1, 2)
    arguments = {"max_total_tokens": 2048, "max_mamba_cache_size": 64}  # the emulator holds no large tensor
    arguments |= keys.pop("engine_kwargs", {})
    config = RolloutConfig(free_cache_engine=True, engine_kwargs={"sglang": arguments}, **keys)
    settings = EngineSettings(Model.find(folder), config, torch.bfloat16, "cuda", 16, 8, (2,), 0, reads_weights=True)
    worker = RolloutWorker(Place(0, 0, 0, config.replica_size, "cuda", "127.0.0.1", 1))
    worker.start(settings, [worker.open_rendezvous([0])])
    try:
        worker.warm_up()
        if config.enable_rollout_routing_replay:
            worker.check_routes()
        check_paths("rollout", [worker.probe()], 0.15)
        worker.reside(False, False)
        worker.reside(True, True)
        probes = worker.probe()
        check_paths("rollout", [probes], 0.15, lambda rows: by_transformers(folder, rows))
        print("agreed:", json.dumps(sorted({path for probe in probes for path in probe.log_probs})), flush=True)
    finally:
        worker.stop()


if len(sys.argv) > 3:  # SGLang's processes import this file too
    globals()[sys.argv[3]]()
if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
