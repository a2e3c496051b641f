"""The agent of `versus_verl.py`. It is a loop for verl, which megaflow runs as it is.

A random model calls no tool, so each of its turns gets a made-up observation. The row says how many, and how long.
"""

import random
import uuid
import zlib
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

_ORDINARY_IDS = range(1000, 30000)


class Observing(AgentLoopBase):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        sizes = row["extra_info"]
        rendered = self.tokenizer.apply_chat_template(list(row["raw_prompt"]), add_generation_prompt=True)
        prompt = list(rendered["input_ids"])
        episode = uuid.uuid4().hex  # its turns go to one replica
        response: list[int] = []
        mask: list[int] = []
        log_probs: list[float] = []
        for turn in range(sizes["turns"]):
            if turn:
                chance = random.Random(zlib.crc32(str(response).encode()))
                observation = chance.choices(_ORDINARY_IDS, k=sizes["observation_tokens"])
                response += observation
                mask += [0] * len(observation)
                log_probs += [0.0] * len(observation)
            reply = await self.server_manager.generate(
                request_id=episode,
                prompt_ids=prompt + response,
                sampling_params=sampling_params | {"max_tokens": sizes["turn_tokens"]},
            )
            response += reply.token_ids
            mask += [1] * len(reply.token_ids)
            log_probs += reply.log_probs
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=mask,
            response_logprobs=log_probs,
            num_turns=2 * sizes["turns"],
            metrics={},
            extra_fields=reply.extra_fields,
        )
