"""All that scorers, metrics and people get of an episode besides its rows. It is kept in JSON's types."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megaflow.agents.episode import Episode, EpisodeRow
from megaflow.agents.replies import ReplyReader
from megaflow.config.secrets import without_secrets
from megaflow.data.prefixes import common_length
from megaflow.models.chat.conversation import Message
from megaflow.rewards.verdicts import Verdict, in_json_types

_BRANCH = "\n\n[branch]\n"


class Ending(NamedTuple):
    """How an agent has ended."""

    verdict: Verdict | None = None  # its own
    failure: str | None = None  # of the kinds in `algorithms.failures`
    reason: str | None = None  # of a failure that the user should hear of


def record_of(
    episode: Episode, messages: Sequence[Message], ending: Ending, reader: ReplyReader, tokenizer: Any
) -> dict[str, Any]:
    """Describe an episode. The `messages` are those of its last call."""
    calls = [call for call in episode.calls if not call.part]
    remarks = episode.remarks
    turn_rewards = [call.reward for call in calls if call.reward is not None]
    words = [reader.own_words(call) for call in calls]
    for_reward = {
        "num_turns": remarks.counts.pop("num_turns", 0) or 2 * len(calls),  # as in verl, with the prompt as a turn
        "tool_rewards": remarks.tool_rewards,
        "turn_scores": turn_rewards,
        "messages": list(messages),
    }
    rows = episode.rows()
    own_rows = [row for row in rows if not row.part]
    record = {
        "verdict": ending.verdict,
        "failure": ending.failure,
        "turn_rewards": turn_rewards,  # a loop's extra fields can replace those in extra_info, but not these
        "own_words": "\n".join(words),
        "last_words": words[-1],
        "text": _text(own_rows, tokenizer),
        "last_row": max(range(len(own_rows)), key=lambda place: own_rows[place].last_call),
        "extra_info": in_json_types(for_reward | remarks.extra_fields),
        "tokens": episode.tokens,
        "counts": dict(remarks.counts),
        "metrics": remarks.metrics,
        "parts": [
            {"verdict": verdict, "text": _text([row for row in rows if row.part == part], tokenizer)}
            for part, verdict in enumerate(episode.other_verdicts, 1)
        ],
        "sampling_seconds": episode.sampling_seconds,
        "tool_seconds": remarks.tool_seconds,
        "reusable_tokens": sum(call.reusable_tokens for call in calls),
        "reused_tokens": sum(min(call.response.cached_tokens, call.reusable_tokens) for call in calls),
    }
    return without_secrets(record)


def record_of_part(record: dict[str, Any], part: int) -> dict[str, Any]:
    """Return the record of the rows that have this part's score. Only that of part 0 counts as an episode."""
    return record | record["parts"][part - 1] | {"last_row": 0, "part": part} if part else record


def _text(rows: list[EpisodeRow], tokenizer: Any) -> str:
    return _BRANCH.join(tokenizer.batch_decode(_new_tokens(rows), skip_special_tokens=True))


def _new_tokens(rows: list[EpisodeRow]) -> list[list[int]]:
    """Return each row from where it parts with the row before it. The first starts after its prompt."""
    shown = []
    before = rows[0].prompt
    for row in rows:
        start = common_length(before, row.prompt)
        shown.append([*row.prompt[start:].tolist(), *row.response.tolist()])
        before = np.concatenate([row.prompt, row.response])
    return shown
