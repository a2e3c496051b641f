"""PPO in plain PyTorch, token by token, from the papers. Nothing of megaflow."""

import torch

from tests.support import oracle

OVERRIDES = [
    "algorithm={adv_estimator:gae,gamma:0.97,lam:0.9,use_kl_in_reward:true}",
    "algorithm.kl_ctrl={type:adaptive,kl_coef:0.1,horizon:20}",
    "actor={ppo_mini_batch_size:2,ppo_epochs:2,entropy_coeff:0.01,use_kl_loss:true,kl_loss_coef:0.05}",
    "actor={clip_ratio:0.05,clip_ratio_high:0.1}",
    "critic.cliprange_value=0.03",
    "rollout={n:2,temperature:0.8}",
]
TEMPERATURE, MINI_BATCH_ROWS = 0.8, 4


class PlainPPO:
    def __init__(self, folder):
        self.actor, self.reference, self.critic = oracle.load(folder), oracle.load(folder), oracle.Critic(folder)
        self.optimizers = {model: oracle.adamw(model, 1e-3, 0.01, eps=1e-5) for model in (self.actor, self.critic)}
        self.kl_coefficient = 0.1

    def step(self, prompts, responses, scores):
        with torch.no_grad():
            rows = [self._experience(*row) for row in zip(prompts, responses, scores, strict=True)]
        everything = torch.cat([row["advantages"] for row in rows])
        for row in rows:
            row["advantages"] = (row["advantages"] - everything.mean()) / (everything.var() + 1e-8).sqrt()
        mean_kl = sum(float((row["old"] - row["ref"]).mean()) for row in rows) / len(rows)
        metrics = {
            "critic/rewards/mean": sum(row["reward"] for row in rows) / len(rows),
            "actor/reward_kl_penalty": mean_kl,
            "actor/reward_kl_penalty_coeff": self.kl_coefficient,
        }
        self.kl_coefficient *= 1 + max(min(mean_kl / 0.1 - 1, 0.2), -0.2) * len(rows) / 20
        metrics["critic/vf_loss"], metrics["critic/grad_norm"] = self._train(self.critic, rows, self._value_loss)
        metrics["actor/loss"], metrics["actor/grad_norm"] = self._train(self.actor, rows, self._policy_loss)
        return metrics

    def _experience(self, prompt, response, score):
        old = oracle.score(self.actor, prompt, response, TEMPERATURE)[0]
        ref = oracle.score(self.reference, prompt, response, TEMPERATURE)[0]
        values = self.critic(prompt, response)
        rewards = -self.kl_coefficient * (old - ref)
        rewards[-1] += score
        deltas = rewards + 0.97 * torch.cat([values[1:], torch.zeros(1)]) - values
        advantages = torch.stack(
            [sum((0.97 * 0.9) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(response))]
        )
        row = dict(tokens=(prompt, response), old=old, ref=ref, values=values, reward=float(rewards.sum()))
        return row | dict(advantages=advantages, returns=advantages + values)

    def _policy_loss(self, row):
        log_probs, entropy = oracle.score(self.actor, *row["tokens"], TEMPERATURE)
        ratio, advantages = (log_probs - row["old"]).exp(), row["advantages"]
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.95, 1.1) * advantages)
        gain = torch.where(advantages < 0, torch.maximum(gain, 3 * advantages), gain)
        to_reference = row["ref"] - log_probs
        return -gain - 0.01 * entropy + 0.05 * (to_reference.exp() - to_reference - 1)

    def _value_loss(self, row):
        values = self.critic(*row["tokens"])
        clipped = row["values"] + (values - row["values"]).clamp(-0.03, 0.03)
        return 0.5 * torch.maximum((values - row["returns"]) ** 2, (clipped - row["returns"]) ** 2)

    def _train(self, model, rows, token_losses):
        losses, norms = [], []
        for first in [*range(0, len(rows), MINI_BATCH_ROWS)] * 2:
            self.optimizers[model].zero_grad()
            loss = torch.cat([token_losses(row) for row in rows[first : first + MINI_BATCH_ROWS]]).mean()
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            self.optimizers[model].step()
        return sum(losses) / len(losses), sum(norms) / len(norms)
