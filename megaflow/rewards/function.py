"""One way to call a reward, whether it is a built-in scorer or a function with verl's signature."""

import asyncio
import copy
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megaflow.config.schema import Config
from megaflow.config.schema.reward import RewardFunctionConfig
from megaflow.data.prompts import Prompts
from megaflow.errors import RunError, UserError
from megaflow.rewards.scorers import SCORER_OF_SOURCE, SCORERS

_KEY = "reward.custom_reward_function"


class RewardFunction:
    def __init__(self, whole: Config, section: str = "reward") -> None:
        self.config = config = getattr(whole, section)
        custom = config.custom_reward_function
        if config.scorer is not None and config.scorer not in SCORERS:
            raise UserError(f"reward.scorer={config.scorer} should be one of {', '.join(SCORERS)}")
        if config.scorer and custom.path:
            raise UserError(f"reward.scorer and {_KEY}.path are both set; set the one you do not want to null")
        if not custom.path and custom != RewardFunctionConfig():
            raise UserError(f"{_KEY}.name and reward_kwargs need {_KEY}.path")
        self._function = _load(Path(custom.path).expanduser(), custom.name) if custom.path else self._built_in
        parameters = inspect.signature(self._function).parameters
        self._takes_extra_info = "extra_info" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        try:
            inspect.signature(self._function).bind(**self._arguments("", "", None, {}))
        except TypeError as error:
            raise UserError(
                f"{custom.name} in {custom.path} should take data_source, solution_str, ground_truth, optionally "
                f"extra_info, and the entries of {_KEY}.reward_kwargs, all by keyword: {error}"
            ) from None

    def check(self, prompts: Prompts) -> None:
        """Refuse rows that the built-in scorers cannot score, before any worker starts."""
        if not self.config.custom_reward_function.path:
            for prompt in prompts.rows:
                try:
                    self._built_in(prompt.data_source, "", prompt.ground_truth)
                except ValueError as error:
                    raise UserError(f"{prompt.origin}: {error}") from None

    def __call__(self, origin: str, data_source: str, response: str, truth: Any, extra_info: Any) -> dict[str, Any]:
        """The `score`, and whatever else the function reports. A bare number is recorded as `acc` too."""
        try:
            result = self._function(**self._arguments(data_source, response, truth, extra_info))
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
        except Exception:
            raise RunError(f"the reward function failed on {origin}:\n{traceback.format_exc()}") from None
        score = result.get("score") if isinstance(result, dict) else result
        if score is None or not hasattr(score, "__float__") or not math.isfinite(score):
            raise RunError(
                f"the reward function returned {result!r:.80} for {origin}; "
                "it should return a finite number, or a dict with one under 'score'"
            )
        return (result if isinstance(result, dict) else {"acc": float(score)}) | {"score": float(score)}

    def _arguments(self, data_source: str, response: str, truth: Any, extra_info: Any) -> dict[str, Any]:
        # Copies, because a group's responses share their row's objects and a function may change them.
        arguments = {"data_source": data_source, "solution_str": response, "ground_truth": copy.deepcopy(truth)}
        if self._takes_extra_info:
            arguments["extra_info"] = copy.deepcopy(extra_info)
        return arguments | self.config.custom_reward_function.reward_kwargs

    def _built_in(self, data_source: str, solution_str: str, ground_truth: Any) -> float:
        name = self.config.scorer or SCORER_OF_SOURCE.get(data_source)
        if name is None:
            raise ValueError(
                f"no built-in scorer covers the data source {data_source!r}; "
                f"set reward.scorer ({', '.join(SCORERS)}) or {_KEY}.path"
            )
        if ground_truth is None:
            raise ValueError(f"the scorer {name} needs a 'ground_truth' in the column 'reward_model'")
        return SCORERS[name](solution_str, ground_truth)


def _load(path: Path, name: str) -> Callable[..., Any]:
    spec = importlib.util.spec_from_file_location(f"megaflow_reward_{path.stem}", path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UserError(f"{_KEY}.path={path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))  # so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place} fails on import: {type(error).__name__}: {error}") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{path} has no function {name!r}; name yours with {_KEY}.name")
    return function
