"""The reward that a config describes. The driver checks it before Ray starts, and each worker loads it again."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from megaflow.config.schema import Config
from megaflow.config.schema.reward import GIVEN_FUNCTION, RewardConfig, RewardFunctionConfig
from megaflow.config.secrets import learn_constants
from megaflow.errors import UserError
from megaflow.rewards.answers.scorers import SCORERS, Unparsed, scorer_of
from megaflow.rewards.judge import JudgeClient
from megaflow.rewards.peers.modules import supply_peers_modules
from megaflow.rewards.peers.slime import as_verls_function, second_of_slimes_parameters
from megaflow.rewards.verdicts import Verdict
from megaflow.user_code import UserFile

if TYPE_CHECKING:  # workers import no torch
    from megaflow.data.prompts import Prompt

_BUFFER = "overlong_buffer_cfg"
_BUFFER_DEFAULTS: dict[str, Any] = {"enable": True, "len": None, "penalty_factor": 1.0, "log": False}
_MANAGERS = ("naive", "dapo", "batch")
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_BATCH_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
# A function gets these too, if it names them.
_OF_EXCHANGE = ("raw_prompt", "conversation")
_OF_EXCHANGES = ("raw_prompts", "conversations")
JUDGE_ADDRESS = "reward_router_address"
_JUDGES_TOKENIZER = "reward_model_tokenizer"


@dataclass(frozen=True)
class OverlongPenalty:
    max_length: int
    buffer: int
    factor: float
    is_logged: bool

    def apply(self, verdict: Verdict, length: int) -> None:
        penalty = self.factor * max(length - (self.max_length - self.buffer), 0) / self.buffer
        verdict["score"] -= penalty
        if self.is_logged:
            verdict.update(overlong_reward=0.0 - penalty, overlong=penalty > 0)


def overlong_penalty(key: str, arguments: dict[str, Any], max_response_length: int) -> OverlongPenalty | None:
    """Read the penalty from `arguments`, which are the value of `key`."""
    given = arguments.get(_BUFFER) or {"enable": False}
    if set(arguments) - {"max_resp_len", _BUFFER} or not isinstance(given, dict) or set(given) - set(_BUFFER_DEFAULTS):
        raise UserError(
            f"{key}={arguments}: without a manager of your own, it takes only max_resp_len and "
            f"{_BUFFER}.{{{','.join(_BUFFER_DEFAULTS)}}}. A function's are custom_reward_function.reward_kwargs"
        )
    is_on, buffer, factor, is_logged = (_BUFFER_DEFAULTS | given).values()
    max_length = arguments.get("max_resp_len") or max_response_length
    if not isinstance(is_on, bool) or not isinstance(is_logged, bool):
        raise UserError(f"{key}.{_BUFFER}.enable and log should be true or false")
    if not is_on:
        return None
    if type(max_length) is not int:
        raise UserError(f"{key}.max_resp_len={max_length} should be a number of tokens")
    if type(buffer) is not int or not 0 < buffer <= max_length:
        raise UserError(f"{key}.{_BUFFER}.len={buffer} should be from 1 to the longest response's {max_length} tokens")
    if type(factor) not in (int, float) or not 0 <= factor < math.inf:
        raise UserError(f"{key}.{_BUFFER}.penalty_factor={factor} should be a number, at least 0")
    return OverlongPenalty(max_length, buffer, factor, is_logged)


class RewardFunction:
    """A reward's settings and files. Make one with `load_reward`, which also runs and checks the user's code."""

    def __init__(self, whole: Config, section: str = "reward", source: UserFile | None = None) -> None:
        """A `source` stands in for the file of the section's `custom_reward_function.path`."""
        self.whole = whole
        self.section = section
        self.config: RewardConfig = getattr(whole, section)
        self._check_keys()
        custom = self.config.custom_reward_function
        manager = self.config.reward_manager
        self.source = source
        if custom.path == GIVEN_FUNCTION and source is None:
            raise UserError("this run's reward was a function given to megaflow.train: give it again, or name a file")
        if custom.path and source is None:
            self.source = UserFile(f"{section}.custom_reward_function.path", custom.path, "reward")
        path = manager.module.path
        self.manager_source = UserFile(f"{section}.reward_manager.module.path", path, "reward") if path else None
        self.takes_whole_batch = bool(path) or manager.name == "batch"
        # A manager's arguments are its own, and so is any penalty that they describe.
        arguments = {} if path else self.config.reward_kwargs
        self.overlong = overlong_penalty(f"{section}.reward_kwargs", arguments, whole.data.max_response_length)
        self.scorers: set[str] = set()  # the built-in ones that the checked rows need

        self.is_async = False  # `load_reward` finds out, by running the file
        self.calls_judge = False  # `load` finds out this, and the next two
        self.reads_tokens = False
        self.reads_conversation = False
        self.judge_address = ""
        self.judges_tokenizer: Any = None

    @property
    def timeout_s(self) -> float:
        """Return a call's time limit. The default is longer with a judge, whose replies wait for one another."""
        if self.config.timeout_s:
            return self.config.timeout_s
        if self.takes_whole_batch:
            return 1800.0
        return 600.0 if self.calls_judge else 60.0

    def with_judge(self, address: str, tokenizer: Any) -> "RewardFunction":
        """Return the reward that calls a judge which has started."""
        reward = copy.copy(self)
        reward.judge_address = address
        reward.judges_tokenizer = tokenizer
        return reward

    @property
    def is_optional(self) -> bool:
        """Say whether the config names no reward, and has agents that may give their own scores."""
        agent = self.whole.rollout.agent
        return self._is_unnamed and bool(agent.function or agent.environment or agent.agent_loop_config_path)

    @property
    def _is_unnamed(self) -> bool:
        is_named = self.source or self.manager_source or self.config.scorer or self.whole.reward.reward_model.enable
        return self.section == "reward" and not is_named

    def _goes_without(self, data_source: str, ground_truth: Any) -> bool:
        """Say whether no scorer fits a row, in a run that trains on no reward. The row then scores 0."""
        is_unneeded = self._is_unnamed and self.whole.distillation.replaces_task
        return is_unneeded and (ground_truth is None or scorer_of(data_source) is None)

    def check(self, prompts: Iterable["Prompt"]) -> None:
        """Refuse rows that the built-in scorers cannot score, before any worker starts."""
        if not self.source and not self.manager_source and not self.is_optional:
            for prompt in prompts:
                self.check_row(prompt.origin, prompt.data_source, prompt.ground_truth)

    def check_row(self, origin: str, data_source: str, ground_truth: Any) -> None:
        if not self.source and not self.manager_source and not self._goes_without(data_source, ground_truth):
            try:
                name = self._scorer(data_source, ground_truth)
                SCORERS[name].read_truths(ground_truth)
            except ValueError as error:
                raise UserError(f"{origin}: {error}") from None
            self.scorers.add(name)

    def load(self) -> Callable[..., Any]:
        """Return a function of the data source, response, ground truth and extra_info, or of lists of them.

        If it `reads_conversation`, the prompt and the conversation follow those.
        """
        if self.source or self.manager_source:
            supply_peers_modules()
        if not self.source:
            return self.built_in
        custom = self.config.custom_reward_function
        key = f"{self.section}.custom_reward_function"
        module = self.source.load()
        learn_constants(module)
        function = getattr(module, custom.name, None)
        if not callable(function):
            raise UserError(f"{self.source.path} has no function {custom.name!r}; name yours with {key}.name")
        if parameter := second_of_slimes_parameters(function):
            if parameter == "samples" or self.takes_whole_batch:
                raise UserError(
                    f"{custom.name} in {custom.path} is written for slime, and such a reward gets one sample at a time "
                    f"here. For many at once, write a function of lists for {self.section}.reward_manager.name=batch"
                )
            self.reads_conversation = self.reads_tokens = True
            return as_verls_function(function, f"{key}.reward_kwargs", custom.reward_kwargs)
        function = partial(function, **self._judge_arguments(function) | custom.reward_kwargs)
        if self.manager_source:  # which calls it in any way that it likes
            return function
        names = _BATCH_ARGUMENTS if self.takes_whole_batch else _ARGUMENTS
        of_exchange = _OF_EXCHANGES if self.takes_whole_batch else _OF_EXCHANGE
        try:
            signature = inspect.signature(function)
            taken = [*names[:3], *(name for name in names[3:] if takes(signature, name))]
            taken += [name for name in of_exchange if _asks_for(signature, name) and name not in custom.reward_kwargs]
            signature.bind(**dict.fromkeys(taken))
        except (TypeError, ValueError) as error:
            if any(f"'{name}'" in str(error) for name in ("judge", JUDGE_ADDRESS, _JUDGES_TOKENIZER)):
                raise UserError(f"{custom.name} in {custom.path} calls a judge, so set judge.model_path") from None
            raise UserError(
                f"{custom.name} in {custom.path} should take {', '.join(names[:3])}, optionally {names[3]}, and the "
                f"entries of {key}.reward_kwargs, all by keyword: {error.__cause__ or error}"
            ) from None

        self.reads_conversation = not set(taken).isdisjoint(of_exchange)
        places = {name: (*names, *of_exchange).index(name) for name in taken}

        def call(*values: Any) -> Any:
            return function(**{name: values[place] for name, place in places.items()})

        return inspect.markcoroutinefunction(call) if inspect.iscoroutinefunction(function) else call

    def _judge_arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return those that the function takes. Through **kwargs it gets only the two that verl gives."""
        if not self.whole.judge.model_path:
            return {}
        signature = inspect.signature(function)
        verls = {JUDGE_ADDRESS: self.judge_address, _JUDGES_TOKENIZER: self.judges_tokenizer}
        arguments = {name: value for name, value in verls.items() if takes(signature, name)}
        if "judge" in signature.parameters:
            arguments["judge"] = JudgeClient(self.judge_address)
        self.calls_judge = "judge" in arguments or JUDGE_ADDRESS in arguments
        return arguments

    def built_in(self, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> Verdict:
        if self._goes_without(data_source, ground_truth):
            return {"score": 0.0}
        scorer = SCORERS[self._scorer(data_source, ground_truth)]
        score, answer = scorer.judge(solution_str, ground_truth)
        verdict: Verdict = {"score": float(score), "acc": float(score >= 1), "pred": answer}
        if scorer.has_parser:
            verdict["parse_failed"] = float(isinstance(answer, Unparsed))
            verdict["pred"] = None if answer is None else str(answer)
        return verdict

    def right_response(self, data_source: str, ground_truth: Any) -> str | None:
        """Return a response that a row's built-in scorer pays for, or None if no built-in scorer can score the row."""
        if self.source:
            return None
        try:
            scorer = SCORERS[self._scorer(data_source, ground_truth)]
            return scorer.form % scorer.read_truths(ground_truth)[0]
        except ValueError:  # only a manager's rows are unchecked, and it may score them in its own way
            return None

    def _scorer(self, data_source: str, ground_truth: Any) -> str:
        name = self.config.scorer or scorer_of(data_source)
        if name is None:
            raise ValueError(
                f"no built-in scorer covers the data source {data_source!r}; "
                f"set {self.section}.scorer ({', '.join(SCORERS)}) or {self.section}.custom_reward_function.path"
            )
        if ground_truth is None:
            raise ValueError(
                f"the scorer {name} needs a 'ground_truth' in the column {self.whole.data.reward_model_key!r}, "
                "a column 'label' or 'ground_truth', or the column that data.ground_truth_key names"
            )
        return name

    def _check_keys(self) -> None:
        config = self.config
        section = self.section
        custom = config.custom_reward_function
        custom_key = f"{section}.custom_reward_function"
        manager = config.reward_manager
        manager_key = f"{section}.reward_manager"
        if config.scorer is not None and config.scorer not in SCORERS:
            raise UserError(f"{section}.scorer={config.scorer} should be one of {', '.join(SCORERS)}")
        if config.scorer and custom.path:
            raise UserError(f"{section}.scorer and {custom_key}.path are both set; set the one you do not want to null")
        if not custom.path and custom != RewardFunctionConfig():
            raise UserError(f"{custom_key}.name and reward_kwargs need {custom_key}.path")
        if manager.source and (manager.source == "importlib") != bool(manager.module.path):
            raise UserError(f"{manager_key}.source=importlib and {manager_key}.module.path go together")
        if not manager.module.path and manager.name not in (None, *_MANAGERS):
            raise UserError(
                f"{manager_key}.name={manager.name} should be one of {', '.join(_MANAGERS)}, "
                f"or a class in {manager_key}.module.path"
            )
        if not manager.module.path and manager.name == "batch" and not custom.path:
            raise UserError(f"{manager_key}.name=batch needs a function of lists in {custom_key}.path")


def _asks_for(signature: inspect.Signature, name: str) -> bool:
    """Say whether a function wants this argument. One with a default other than None is the function's own option."""
    parameter = signature.parameters.get(name)
    return parameter is not None and (parameter.default is parameter.empty or parameter.default is None)


def takes(signature: inspect.Signature, name: str) -> bool:
    return name in signature.parameters or any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
