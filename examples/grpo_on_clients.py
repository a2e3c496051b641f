"""GRPO on the sampler and the trainer alone: python examples/grpo_on_clients.py [MODEL] [FOLDER]"""

import random
import re
import sys
from statistics import fmean, stdev

import megaflow

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = sys.argv[2] if len(sys.argv) > 2 else "runs/grpo_on_clients"
random.seed(0)

with megaflow.Cluster({"model.path": model, "rollout.deterministic": True}) as cluster:
    tokenizer = cluster.tokenizer
    for step in range(1, 13):
        sums = [(random.randint(1, 12), random.randint(1, 12)) for _ in range(4)]
        questions = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
        prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True)["input_ids"]
        groups = cluster.sampler.sample(prompts, n=8, max_tokens=16).result()
        tokens = sum(len(sample.tokens) for group in groups for sample in group)

        rows, all_rewards = [], []
        for (a, b), prompt, group in zip(sums, prompts, groups, strict=True):
            rewards = []
            for sample in group:  # 1 if it ends by itself, and its last number is right
                numbers = re.findall(r"\d+", tokenizer.decode(sample.tokens))
                rewards.append(float(not sample.truncated and numbers[-1:] == [str(a + b)]))
            for sample, reward in zip(group, rewards, strict=True):
                advantage = (reward - fmean(rewards)) / (stdev(rewards) + 1e-6)
                weights = [0] * len(prompt) + [advantage / tokens] * len(sample.tokens)
                rows.append({"tokens": prompt + sample.tokens, "weights": weights})
            all_rewards += rewards

        # On policy, the policy gradient is that of the cross-entropy, weighted by the advantages.
        cluster.trainer.forward_backward(rows, loss="cross_entropy")
        norm = cluster.trainer.optim_step(lr=3e-5).result()["grad_norm"]
        cluster.sync_weights().result()
        print(f"step {step}: reward {fmean(all_rewards):.3f}, gradient norm {norm:.2f}")
    cluster.trainer.export(folder).result()
