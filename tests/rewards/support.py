"""What several tests of rewards share."""

from megaflow.rewards.manager import Manager
from megaflow.rewards.verdicts import WholeBatch
from tests.rewards.conftest import TOKENIZER, responses

OLDER = """
import torch

@register("mine")
class Mine(AbstractRewardManager):
    def __init__(self, tokenizer, num_examine, compute_score=None, reward_fn_key="data_source", tip=0):
        self.tokenizer, self.key, self.tip = tokenizer, reward_fn_key, tip
        self.compute_score = compute_score or default_compute_score

    def __call__(self, data: DataProto, return_dict: bool = False):
        assert self._extract_reward_from_rm_scores(data, return_dict) is None and "rm_scores" not in data.batch.keys()
        rewards, seen = torch.zeros_like(data.batch["responses"], dtype=torch.float32), []
        for i in range(len(data)):
            width = data[i].batch["prompts"].shape[-1]
            mask, columns = data[i].batch["attention_mask"], data[i].non_tensor_batch
            prompt = self.tokenizer.decode(data[i].batch["prompts"][-mask[:width].sum() :])
            length = mask[width:].sum()
            text = self.tokenizer.decode(data[i].batch["responses"][:length], skip_special_tokens=True)
            truth, extra = columns["reward_model"]["ground_truth"], columns["extra_info"]
            rewards[i, length - 1] = self.compute_score(columns[self.key], text, truth, extra_info=extra)
            if "t" in text:
                rewards[i, text.index("t")] += self.tip
            if text == "nan":
                rewards[i, 0] = torch.nan
            seen.append(prompt + columns["ability"])
        return {"reward_tensor": rewards, "reward_extra_info": {"seen": seen}} if return_dict else rewards
"""


def call_here(reward, *texts):
    """As a worker does, without the seconds that one takes to import torch."""
    batch = responses(*texts)
    calls = [("toy", text, "7", {}, None) for text in texts]
    whole = WholeBatch(calls, batch["prompts"].tolist(), batch["responses"].tolist(), batch["columns"])
    return Manager(reward, reward.load(), TOKENIZER)(whole)
