"""A program on a `Cluster` whose sampler and trainer take turns on one GPU. It prints what the test compares."""

import json
import sys

import megaflow

model, folder = sys.argv[1:]
offloading = {f"actor.megatron.{name}_offload": True for name in ("param", "grad", "optimizer")}
keys = {"model.path": model, "rollout.max_model_len": 32, "rollout.max_num_seqs": 8, "trainer.n_gpus_per_node": 1}
prompt = [3, 4, 5]
rows = [{"tokens": [*prompt, token, 9], "weights": [0, 0, 0, 1, 1]} for token in (20, 30)]

with megaflow.Cluster(keys | offloading | {"actor.optim.clip_grad": 0}) as cluster:
    trainer, sampler = cluster.trainer, cluster.sampler

    def greedy():
        [[sample]] = sampler.sample([prompt], max_tokens=4, temperature=0).result()
        return sample.tokens, sample.log_probs

    seen = {"before": greedy()}
    trainer.forward_backward(rows[:1])
    seen["between"] = greedy()
    trainer.forward_backward(rows[1:])
    seen["norm"] = trainer.optim_step(lr=0.02).result()["grad_norm"]
    seen["unsynced"] = greedy()
    cluster.sync_weights()
    trainer.export(folder)
    seen["synced"] = greedy()
    assert cluster.config.rollout.free_cache_engine
print("seen:", json.dumps(seen | {"prompt": prompt, "rows": rows}))
