"""Play an environment that has `reset` and `step`, in the manner of Gym or of OpenEnv."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megaflow.agents.model import AgentModel
from megaflow.agents.task import AgentTask
from megaflow.agents.threads import OwnThread
from megaflow.models.chat.renderer import Renderer

_OUTCOME_FIELDS = ("reward", "done", "terminated", "truncated", "info", "metadata")


class _Outcome(NamedTuple):
    observation: Any
    reward: float | None
    is_done: bool


async def play(
    make: Callable[..., Any], renderer: Renderer, most_observations: int | None, task: AgentTask, model: AgentModel
) -> None:
    """Play one episode in a new environment. Each step's reward is that of the turn that led to it."""
    with OwnThread() as thread:  # one for all its calls, since it may hold what only one thread can use
        environment = await thread.call(make, **_wanted(make, task))
        try:
            first = _first_observation(await thread.call(environment.reset, **_wanted(environment.reset, task)))
            messages = _opening(task.messages, _as_messages(first, renderer))
            observations = 0
            while True:
                reply = await model.chat(messages, task.tools, getattr(environment, "stop", None))
                action = reply if task.tools else reply.text + (reply.stop or "")
                outcome = _outcome(await thread.call(environment.step, action))
                if outcome.reward is not None:
                    model.reward_turn(outcome.reward, reply)
                if outcome.is_done:
                    return
                if observations == most_observations:
                    raise model.episode.refuse(f"the episode has had its {observations} observation(s)")
                observations += 1
                observation = "" if outcome.observation is None else outcome.observation
                messages += [reply.message, *_as_messages(observation, renderer)]
        finally:
            if hasattr(environment, "close"):
                await thread.call(environment.close)


def _wanted(function: Callable[..., Any], task: AgentTask) -> dict[str, Any]:
    """Return those of the arguments `task` and `seed` that a function names."""
    offered = {"task": task, "seed": task.seed}
    return {name: value for name, value in offered.items() if name in inspect.signature(function).parameters}


def _first_observation(result: Any) -> Any:
    if isinstance(result, tuple) and len(result) == 2:
        return result[0]
    fields = _fields(result)
    return _observation_in(fields) if "done" in fields or "observation" in fields else result


def _outcome(result: Any) -> _Outcome:
    if isinstance(result, tuple) and len(result) in (3, 4, 5):
        is_cut_short = len(result) == 5 and result[3]
        observation, reward, is_done = result[:3]
        return _Outcome(observation, reward, bool(is_done or is_cut_short))
    fields = _fields(result)
    if "done" not in fields:
        raise TypeError(
            f"step returned {result!r:.80}; it should return (observation, reward, done), Gym's tuple of four or five, "
            "or an object or dict with `reward` and `done`"
        )
    return _Outcome(_observation_in(fields), fields.get("reward"), bool(fields["done"]))


def _fields(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})


def _observation_in(fields: Mapping[str, Any]) -> Any:
    """Return what the model may see of a result, which is never its reward."""
    if "observation" in fields:
        inner = _fields(fields["observation"])
        return _observation_in(inner) if "done" in inner else fields["observation"]
    shown = {name: value for name, value in fields.items() if name not in _OUTCOME_FIELDS}
    return next(iter(shown.values())) if len(shown) == 1 else shown


def _as_messages(observation: Any, renderer: Renderer) -> list[dict[str, Any]]:
    if observation is None:
        return []
    messages = [observation] if isinstance(observation, dict) else observation
    if isinstance(messages, list) and messages and all(isinstance(each, dict) and "role" in each for each in messages):
        return messages
    if not isinstance(observation, str):
        observation = json.dumps(dict(_fields(observation)) or observation, ensure_ascii=False, default=_plain)
    return [{"role": "user", "content": renderer.unarmed(observation)}]


def _plain(value: Any) -> Any:
    """Return an array as a list, since its text would leave out the middle of a long one."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _opening(prompt: list[dict[str, Any]], first: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join the row's prompt and the first observation. Many templates refuse two turns of the user's in a row."""
    if len(first) == 1 and first[0]["role"] == prompt[-1]["role"] == "user":
        texts = dict.fromkeys([prompt[-1]["content"], first[0]["content"]])
        return [*prompt[:-1], {"role": "user", "content": "\n\n".join(filter(None, texts))}]
    return [*prompt, *first]
