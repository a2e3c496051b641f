"""Play an environment that has `reset` and `step`, in the manner of Gym or of OpenEnv."""

import inspect
import json
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from megaflow.agents.chat import AgentModel
from megaflow.agents.task import AgentTask
from megaflow.agents.threads import OwnThread
from megaflow.errors import InfrastructureError
from megaflow.models.chat.renderer import Renderer

_OUTCOME_FIELDS = ("reward", "done", "terminated", "truncated", "info", "metadata")
_ENDINGS = {"done", "terminated"}


class _Outcome(NamedTuple):
    observation: Any
    reward: float | None
    is_done: bool
    is_cut_short: bool  # Gym's `truncated`: the environment's own limit has ended the episode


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
                action = reply if task.tools else reply.written
                outcome = _outcome(await thread.call(environment.step, action))
                if outcome.reward is not None:
                    model.reward_turn(outcome.reward, reply)
                if outcome.is_cut_short and not outcome.is_done:
                    model.episode.limit = "the environment has cut the episode short"
                if outcome.is_done or outcome.is_cut_short:
                    return
                if observations == most_observations:
                    raise model.episode.refuse(f"the episode has had its {observations} observation(s)")
                observations += 1
                observation = "" if outcome.observation is None else outcome.observation
                messages += [reply.message, *_as_messages(observation, renderer)]
        finally:
            has_failed = sys.exception() is not None
            try:
                await thread.call(getattr(environment, "close", lambda: None))
            except Exception as error:
                if not has_failed:  # or else this follows from that failure, which may be the model's
                    raise InfrastructureError("the environment could not be closed") from error
                traceback.print_exc()


def _wanted(function: Callable[..., Any], task: AgentTask) -> dict[str, Any]:
    """Return those of the arguments `task` and `seed` that a function names."""
    offered = {"task": task, "seed": task.seed}
    return {name: value for name, value in offered.items() if name in inspect.signature(function).parameters}


def _first_observation(result: Any) -> Any:
    fields = _fields(result)
    if fields.keys() & {*_ENDINGS, "observation"}:
        return _observation_in(result)
    return result[0] if isinstance(result, tuple) and len(result) == 2 else result


def _outcome(result: Any) -> _Outcome:
    fields = _fields(result)
    if fields.keys() & _ENDINGS and not (isinstance(result, tuple) and "observation" not in fields):
        is_done = bool(fields.get("done") or fields.get("terminated"))
        is_cut_short = bool(fields.get("truncated"))
        observation = None if is_done or is_cut_short else _observation_in(result)
        has_ended_itself = bool(fields.get("terminated")) or (is_done and not is_cut_short)
        return _Outcome(observation, fields.get("reward"), has_ended_itself, is_cut_short)
    if not isinstance(result, tuple) or len(result) not in (3, 4, 5):
        raise TypeError(
            f"step returned {result!r:.80}; it should return (observation, reward, done), Gym's tuple of four or five, "
            "or an object or dict with `reward` and `done`"
        )
    observation, reward, done, fourth = (*result, None)[:4]
    if isinstance(fourth, Mapping) and fourth.get("TimeLimit.truncated"):  # as older releases of Gym say it
        return _Outcome(observation, reward, False, True)
    return _Outcome(observation, reward, bool(done), isinstance(fourth, bool | int | np.bool_) and bool(fourth))


def _fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    attributes = value._asdict() if hasattr(value, "_asdict") else getattr(value, "__dict__", {})
    return {name: item for name, item in attributes.items() if not name.startswith("_")}


def _observation_in(result: Any, is_observation: bool = False) -> Any:
    """Return what the model may see of a result. Further fields may hold the answer, so it takes no guess."""
    fields = _fields(result)
    if "observation" in fields:
        inner = fields["observation"]
        return _observation_in(inner, is_observation=True) if _fields(inner).keys() & _ENDINGS else inner
    shown = {name: value for name, value in fields.items() if name not in _OUTCOME_FIELDS}
    if len(shown) == 1:
        return next(iter(shown.values()))
    is_openenvs = any(kind.__name__.endswith("Observation") for kind in type(result).__mro__)
    if shown and not (is_observation or is_openenvs):
        raise InfrastructureError(
            f"the environment returned the fields {', '.join(map(str, shown))}, and it is unclear which the model may "
            "see; put those under `observation`"
        )
    return shown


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
