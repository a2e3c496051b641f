"""All that scorers, metrics and people get of an episode besides its rows. It is kept in JSON's types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megaflow.agents.episode import Episode, EpisodeRow
from megaflow.agents.replies import ReplyReader
from megaflow.data.prefixes import common_length
from megaflow.models.chat.conversation import Message
from megaflow.rewards.verdicts import Verdict, in_json_types

_BRANCH = "\n\n[branch]\n"


def record_of(
    episode: Episode, messages: Sequence[Message], verdict: Verdict | None, reader: ReplyReader, tokenizer: Any
) -> dict[str, Any]:
    """Describe an episode. The `messages` are those of its last call, and the `verdict` is the agent's own."""
    calls = episode.calls
    remarks = episode.remarks
    turn_rewards = [call.reward for call in calls if call.reward is not None]
    words = [reader.own_words(call) for call in calls]
    for_reward = {
        "num_turns": remarks.counts.pop("num_turns", 0) or 2 * len(calls),  # as in verl, with the prompt as a turn
        "tool_rewards": remarks.tool_rewards,
        "turn_scores": turn_rewards,
        "messages": list(messages),
    }
    return {
        "verdict": verdict,
        "turn_rewards": turn_rewards,  # a loop's extra fields can replace those in extra_info, but not these
        "own_words": "\n".join(words),
        "last_words": words[-1],
        "text": _BRANCH.join(tokenizer.batch_decode(_new_tokens(episode.rows()), skip_special_tokens=True)),
        "extra_info": in_json_types(for_reward | remarks.extra_fields),
        "tokens": episode.tokens,
        "counts": dict(remarks.counts),
        "sampling_seconds": episode.sampling_seconds,
        "tool_seconds": remarks.tool_seconds,
        "reusable_tokens": sum(call.reusable_tokens for call in calls),
        "reused_tokens": sum(min(call.response.cached_tokens, call.reusable_tokens) for call in calls),
    }


def _new_tokens(rows: list[EpisodeRow]) -> list[list[int]]:
    """Return each row from where it parts with the row before it. The first starts after its prompt."""
    shown = []
    before = rows[0].prompt
    for row in rows:
        start = common_length(before, row.prompt)
        shown.append([*row.prompt[start:].tolist(), *row.response.tolist()])
        before = np.concatenate([row.prompt, row.response])
    return shown
