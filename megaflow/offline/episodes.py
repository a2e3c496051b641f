"""`megaflow generate` with agents: it plays each row's episodes, and writes them whole."""

import json
import math
from typing import Any

from megaflow.algorithms.failures import AGENT, POLICY
from megaflow.config.schema import Config
from megaflow.data.journal import Journal
from megaflow.data.prompts import Prompts
from megaflow.engines.sglang.settings import Sampling
from megaflow.experience.agents import Agents
from megaflow.tracking.console import Progress

EPISODES_COLUMN = "episodes"

_FAILED = {"response": "", "failed": True}


def play_rows(config: Config, agents: Agents, prompts: Prompts, journal: Journal) -> None:
    """Play the rows that the journal lacks. It keeps each episode as JSON."""
    how = config.rollout
    missing = journal.missing()
    sampling = Sampling(config.data.max_response_length, how.temperature, how.top_p, how.top_k)
    block = math.ceil(how.agent.max_concurrent / how.n)
    progress = Progress("generated", len(prompts), len(prompts) - len(missing))
    agents.wait_until_up()
    for first in range(0, len(missing), block):
        rows = missing[first : first + block].tolist()
        episodes = agents.generate(prompts.batch(rows).repeat(how.n), sampling, "generate").result().by_episode()
        facts = episodes["asked_row"].tolist(), episodes["episode_record"], episodes["truncated"].tolist()
        played = {number: _described(*episode) for number, *episode in zip(*facts, strict=True)}
        texts = [json.dumps(played.get(number, _FAILED)) for number in range(len(rows) * how.n)]
        journal.add({row: texts[index * how.n : (index + 1) * how.n] for index, row in enumerate(rows)})
        progress.add(len(rows))


def episode_columns(response_column: str, episodes: list[str]) -> dict[str, list[str]]:
    """Return a row's new columns. The responses are the model's own words, so that `eval` scores those."""
    return {response_column: [json.loads(episode)["response"] for episode in episodes], EPISODES_COLUMN: episodes}


def _described(record: dict[str, Any], is_truncated: bool) -> dict[str, Any]:
    returned = (record["verdict"] or {}).get("score")
    facts = {"response": record["own_words"], "text": record["text"], "returned": returned, "truncated": is_truncated}
    outcome = _FAILED if record["failure"] in (AGENT, POLICY) else {"failed": False}
    return record["extra_info"] | facts | outcome
