"""The reward that a config describes. The driver checks it before Ray starts, and each worker loads it again."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from megaflow.config.schema import Config
from megaflow.config.schema.reward import RewardConfig, RewardFunctionConfig
from megaflow.errors import UserError
from megaflow.rewards.overlong import overlong_penalty
from megaflow.rewards.scorers import SCORERS, Unparsed, scorer_of
from megaflow.rewards.verdicts import Verdict
from megaflow.user_code import UserFile

if TYPE_CHECKING:  # workers import no torch
    from megaflow.data.prompts import Prompt

_MANAGERS = ("naive", "dapo", "batch")
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_BATCH_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")


class RewardFunction:
    """A reward's settings and files. Make one with `load_reward`, which also runs and checks the user's code."""

    def __init__(self, whole: Config, section: str = "reward") -> None:
        self.whole = whole
        self.section = section
        self.config: RewardConfig = getattr(whole, section)
        self._check_keys()
        custom = self.config.custom_reward_function
        manager = self.config.reward_manager
        self.source = UserFile(f"{section}.custom_reward_function.path", custom.path, "reward") if custom.path else None
        path = manager.module.path
        self.manager_source = UserFile(f"{section}.reward_manager.module.path", path, "reward") if path else None
        self.takes_whole_batch = bool(path) or manager.name == "batch"
        self.timeout_s = self.config.timeout_s or (1800.0 if self.takes_whole_batch else 60.0)
        # A manager's arguments are its own, and so is any penalty that they describe.
        arguments = {} if path else self.config.reward_kwargs
        self.overlong = overlong_penalty(f"{section}.reward_kwargs", arguments, whole.data.max_response_length)
        self.scorers: set[str] = set()  # the built-in ones that the checked rows need

        self.is_async = False  # `load_reward` finds out, by running the file

    @property
    def is_optional(self) -> bool:
        """Say whether the config names no reward, and has agents that may give their own scores."""
        agent = self.whole.rollout.agent
        is_named = self.source or self.manager_source or self.config.scorer or self.whole.reward.reward_model.enable
        has_own_agents = agent.function or agent.environment or agent.agent_loop_config_path
        return self.section == "reward" and bool(has_own_agents) and not is_named

    def check(self, prompts: Iterable["Prompt"]) -> None:
        """Refuse rows that the built-in scorers cannot score, before any worker starts."""
        if not self.source and not self.manager_source and not self.is_optional:
            for prompt in prompts:
                self.check_row(prompt.origin, prompt.data_source, prompt.ground_truth)

    def check_row(self, origin: str, data_source: str, ground_truth: Any) -> None:
        if not self.source and not self.manager_source:
            try:
                name = self._scorer(data_source, ground_truth)
                SCORERS[name].read_truths(ground_truth)
            except ValueError as error:
                raise UserError(f"{origin}: {error}") from None
            self.scorers.add(name)

    def load(self) -> Callable[..., Any]:
        """Return a function of the data source, response, ground truth and extra_info, or of lists of them."""
        if not self.source:
            return self.built_in
        custom = self.config.custom_reward_function
        key = f"{self.section}.custom_reward_function"
        function = getattr(self.source.load(), custom.name, None)
        if not callable(function):
            raise UserError(f"{self.source.path} has no function {custom.name!r}; name yours with {key}.name")
        function = partial(function, **custom.reward_kwargs)
        if self.manager_source:  # which calls it in any way that it likes
            return function
        names = _BATCH_ARGUMENTS if self.takes_whole_batch else _ARGUMENTS
        try:
            signature = inspect.signature(function)
            taken = names if takes(signature, names[3]) else names[:3]
            signature.bind(**dict.fromkeys(taken))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{custom.name} in {custom.path} should take {', '.join(names[:3])}, optionally {names[3]}, and the "
                f"entries of {key}.reward_kwargs, all by keyword: {error.__cause__ or error}"
            ) from None

        def call(*values: Any) -> Any:
            return function(**dict(zip(taken, values, strict=False)))

        return inspect.markcoroutinefunction(call) if inspect.iscoroutinefunction(function) else call

    def built_in(self, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> Verdict:
        scorer = SCORERS[self._scorer(data_source, ground_truth)]
        is_right, answer = scorer.judge(solution_str, ground_truth)
        score = float(is_right)
        verdict: Verdict = {"score": score, "acc": score, "pred": answer}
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
                "a column 'label', or the column that data.ground_truth_key names"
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


def takes(signature: inspect.Signature, name: str) -> bool:
    return name in signature.parameters or any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
