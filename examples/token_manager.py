"""A reward manager with a reward for each token: the usual score at the end, and a cost wherever a token repeats.

reward.reward_manager.module.path=examples/token_manager.py reward.reward_kwargs.repeat_cost=0.05
"""

from collections.abc import Callable
from typing import Any

import torch


class RepetitionManager:
    def __init__(self, tokenizer: Any, compute_score: Callable[..., Any], repeat_cost: float = 0.1) -> None:
        self.tokenizer, self.compute_score, self.repeat_cost = tokenizer, compute_score, repeat_cost

    def __call__(self, data: Any) -> dict[str, Any]:
        responses, mask = data.batch["responses"], data.batch["response_mask"]
        repeats = torch.zeros_like(mask)
        repeats[:, 1:] = (responses[:, 1:] == responses[:, :-1]) * mask[:, 1:]
        rewards = -self.repeat_cost * repeats
        for index, row in enumerate(data):
            length, columns = int(mask[index].sum()), row.non_tensor_batch
            result = self.compute_score(
                data_source=columns["data_source"],
                solution_str=self.tokenizer.decode(responses[index, :length], skip_special_tokens=True),
                ground_truth=columns["reward_model"]["ground_truth"],
                extra_info=columns["extra_info"],
            )
            rewards[index, length - 1] += result["score"] if isinstance(result, dict) else result
        return {"reward_tensor": rewards, "reward_extra_info": {"repeats": repeats.sum(1)}}
